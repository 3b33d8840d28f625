"""Simulated tasks, as Datasets that `sp.observe` takes.

A variable with the attribute `truth_of` holds the true value of the latent site that it names. The
attributes `start_mean`, `start_sd`, `classes` and `rooms` describe its observer's starting belief.
"""

from surprise_ppl.tasks.categorical import volatile_categorical
from surprise_ppl.tasks.gaussian import gaussian_jumps, volatile_gaussian
from surprise_ppl.tasks.rooms import between_rooms, maze
from surprise_ppl.tasks.stimuli import oddball, roving
from surprise_ppl.tasks.truth import truths

__all__ = [
    "between_rooms",
    "gaussian_jumps",
    "maze",
    "oddball",
    "roving",
    "truths",
    "volatile_categorical",
    "volatile_gaussian",
]
