"""Models that turn frames into maps."""
