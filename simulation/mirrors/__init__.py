"""Random episodes on a stage of mirrors, whose handlers keep stores that must equal the bucket."""
