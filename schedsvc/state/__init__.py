"""The ledger, what is derived from it, forks and the audit."""
