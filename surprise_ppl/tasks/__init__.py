"""Simulated tasks, as Datasets that `sp.observe` takes.

A variable with the attribute `truth_of` holds the true value of the latent site that it names. The
attributes `start_mean` and `start_sd`, or `classes`, describe its observer's starting belief.
"""

from surprise_ppl.tasks.categorical import volatile_categorical
from surprise_ppl.tasks.gaussian import gaussian_jumps, volatile_gaussian
from surprise_ppl.tasks.truth import truths

__all__ = ["gaussian_jumps", "truths", "volatile_categorical", "volatile_gaussian"]
