"""The arguments through which a person's response reaches the observer, as the arm of a bandit does.

An argument that indexes the latent sites may be the chosen arm, or a cue after which people predict the
outcome. It is the arm if it equals the response, and a cue if it has little to do with the response. In
between the data can't tell the two apart, so `Choice` must be told.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from surprise_ppl.drivers.batching.batch import Batch
from surprise_ppl.drivers.categories import count_classes
from surprise_ppl.engines.model.trial import PREVIOUS
from surprise_ppl.errors import InputError
from surprise_ppl.fitting.sheet import Sheet
from surprise_ppl.responses import Choice, Custom, Response
from surprise_ppl.responses.base import RESPONSE

PREDICTS = "predicts_outcome"  # the attribute with which `simulate` marks responses that are not arms
_NEARLY_ALL = 0.9  # of the responses
_CLEAR_KAPPA, _CLEAR_Z = 0.4, 5.0  # agreement beyond chance: Cohen's kappa, or its standard errors


class Link(NamedTuple):
    """An argument that follows the response."""

    argument: str
    agreement: float  # the share of responses that it equals
    recoded: bool  # it follows only once the options are renamed
    differs: np.ndarray  # (sequence, trial)


def find_links(batch: Batch, sheet: Sheet, response: Response) -> list[Link]:
    """The arguments that hold the person's own response. A `Choice` that could mean two things is refused."""
    is_choice = isinstance(response, Choice)
    arms = response.arms if isinstance(response, Choice) else None
    if RESPONSE not in sheet.dataset:
        return []
    columns = batch.sequences.columns
    links = [Link(a, 1.0, False, np.zeros_like(sheet.padding)) for a in columns if columns[a] == RESPONSE]
    if arms is False or (not arms and sheet.dataset[RESPONSE].attrs.get(PREDICTS)):
        return links
    discrete = isinstance(response, Choice | Custom)
    others = [a for a in _covariates(batch) if columns[a] != RESPONSE]
    found = [link for argument in others if (link := _link(batch, sheet, argument, discrete, arms))]
    if links := links + [link for link in found if link.agreement == 1]:
        return links
    if not found:
        if is_choice and arms is None:
            _refuse_unfed_arm(batch)
        return []
    link = max(found, key=lambda link: (not link.recoded, link.agreement))
    if is_choice and link.recoded:
        raise _unlinked(link.argument, "follows the response, but is coded differently")
    if is_choice and arms is None and _could_be_outcomes(batch, sheet):
        raise InputError(
            f"The observer's argument {link.argument!r} follows the response, but differs from it "
            f"{sheet.places(link.differs)}. If people choose among arms, give Choice(arms=True): the "
            f"response is scored, and {link.argument!r} is learnt about. If {link.argument!r} is a cue and "
            "people predict the outcome, give Choice(arms=False)."
        )
    return [link]


def _covariates(batch: Batch) -> list[str]:
    """The arguments that take one number from the data on each trial, other than the outcome."""
    sequences, outcome = batch.sequences, batch.plan.program.observation_arguments
    return [a for a in sequences.columns if a not in (*outcome, PREVIOUS) and not sequences.event_dims[a]]


def _values(sheet: Sheet, column: str) -> pd.Series:
    """The column as it was given, for each cell that has a value."""
    values = pd.Series(sheet.cells(sheet.dataset[column].variable).ravel())
    return values[values.notna() & (values != "") & ~sheet.padding.ravel()].astype(object)


def _link(batch: Batch, sheet: Sheet, argument: str, discrete: bool, arms: bool | None) -> Link | None:
    own, responses = _values(sheet, batch.sequences.columns[argument]), _values(sheet, RESPONSE)
    own, responses = own.align(responses, join="inner")
    if own.empty:
        return None
    differs = np.zeros(sheet.padding.shape, bool)
    differs.flat[own.index[own != responses]] = True
    agreement, options = float((own == responses).mean()), set(own)
    link = Link(argument, agreement, False, differs)
    indexes = _may_index(batch, argument, options)
    if agreement == 1 or (agreement >= _NEARLY_ALL and (indexes or len(options) > 1)):
        return link
    # One more kind of response is allowed, since it may be the code of a missed trial.
    if not (discrete and indexes) or responses.nunique() > len(options) + 1:
        return None
    outcomes = batch.sequences.categories.get(batch.plan.program.observation_arguments[0], ())
    if not arms and set(responses) <= set(outcomes) and not set(responses) <= options:
        return None
    chance = own.value_counts(normalize=True).mul(responses.value_counts(normalize=True)).sum()
    if agreement - chance > (1 - chance) * min(_CLEAR_KAPPA, _CLEAR_Z / math.sqrt(len(own))):
        return link
    subjects = sheet.subject_of[own.index // sheet.padding.shape[1]]
    if _follows_when_renamed(subjects, pd.factorize(own)[0], pd.factorize(responses)[0]):
        return link._replace(recoded=True)
    return link if arms and set(responses) <= options else None


def _may_index(batch: Batch, argument: str, values: set[object]) -> bool:
    program = batch.plan.program
    coded = program.arguments[argument].kind != "real" or argument in batch.sequences.categories
    return (coded or values == {0, 1}) and sum(math.prod(site.shape) for site in program.latents) > 1


def _follows_when_renamed(subjects: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether Cohen's kappa is clear under each subject's best pairing of the two sets of codes."""
    tables = np.zeros((subjects.max() + 1, first.max() + 1, second.max() + 1))
    np.add.at(tables, (subjects, first, second), 1)
    agreed = expected = 0.0
    for table in tables[np.unique(subjects)]:
        rows, columns = linear_sum_assignment(table, maximize=True)
        agreed += table[rows, columns].sum()
        expected += table.sum(axis=1)[rows] @ table.sum(axis=0)[columns] / table.sum()
    return agreed - expected > _CLEAR_KAPPA * (len(subjects) - expected)


def _could_be_outcomes(batch: Batch, sheet: Sheet) -> bool:
    labels = batch.sequences.categories.get(batch.plan.program.observation_arguments[0])
    return set(_values(sheet, RESPONSE)) <= set(labels or range(count_classes(batch.plan) or 0))


def _refuse_unfed_arm(batch: Batch) -> None:
    """A bandit whose arm keeps its default would pass for a task in which people predict the outcome."""
    program, parameters = batch.plan.program, batch.request.parameters
    if index_arguments(batch) or PREVIOUS in program.arguments:
        return
    if any(site.batch_shape for site in program.latents):
        given = {*program.arguments, *parameters.observer, *parameters.static}
        for name, argument in batch.request.signature.items():
            if name not in given and type(argument.default) is int and argument.default == 0:
                raise _unlinked(name, "is 0 on every trial, since no column feeds it")


def index_arguments(batch: Batch) -> list[str]:
    return [name for name in _covariates(batch) if batch.plan.program.arguments[name].kind == "integer"]


def _unlinked(argument: str, cause: str) -> InputError:
    return InputError(
        f"The observer's argument {argument!r} {cause}. For a bandit, map both it and {RESPONSE!r} to the "
        "column of choices. If people predict the outcome, give Choice(arms=False)."
    )
