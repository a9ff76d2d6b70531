"""The `claimcheck` command. It formats what the library returns."""
