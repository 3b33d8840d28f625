"""The experiments of two papers, with their figures and a verdict on each claim."""
