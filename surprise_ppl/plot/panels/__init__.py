"""The panels of which the figure of one sequence is made."""
