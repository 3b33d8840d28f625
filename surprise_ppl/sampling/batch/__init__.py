"""`surprise`: the measures for one batch of data."""
