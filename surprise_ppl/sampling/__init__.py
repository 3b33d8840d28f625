"""What is computed from posterior draws: the surprise of a batch, and beliefs drawn by NUTS."""
