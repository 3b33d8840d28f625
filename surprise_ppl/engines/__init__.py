"""Ways to hold a belief, behind the one interface in `interface`."""
