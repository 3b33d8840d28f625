"""A result's outputs as BIDS events files, each with a sidecar."""
