"""The replication report."""
