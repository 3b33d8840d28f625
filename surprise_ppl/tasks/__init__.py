"""Simulated tasks, as Datasets that `sp.observe` takes.

A variable with the attribute `truth_of` holds the true value of the latent site that it names. The
attributes `start_mean` and `start_sd` give the belief with which the task's observer starts.
"""

from surprise_ppl.tasks.gaussian import gaussian_jumps
from surprise_ppl.tasks.truth import truths

__all__ = ["gaussian_jumps", "truths"]
