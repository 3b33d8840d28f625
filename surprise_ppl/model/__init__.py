"""Reading a NumPyro function: its sites, how they depend on one another, and whether its inputs are valid."""
