"""Small in-memory AWS services. tests/simulation holds them to what moto does."""
