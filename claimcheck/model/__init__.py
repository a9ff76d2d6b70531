"""What every role shares: the check, rows, the ledger, letters, names, configuration, errors."""
