"""Running many lanes: on which devices, in what tiles, and where the outputs go."""
