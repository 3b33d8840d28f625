"""The arguments through which a person's response reaches the observer, as the arm of a bandit does."""

from surprise_ppl.drivers.batching.batch import Batch
from surprise_ppl.drivers.plan import Plan
from surprise_ppl.drivers.sequences import Sequences
from surprise_ppl.errors import InputError
from surprise_ppl.responses.base import RESPONSE


def choice_arguments(sequences: Sequences, plan: Plan) -> list[str]:
    """The observer's arguments, other than the outcome, that hold the person's own response."""
    if RESPONSE not in sequences.dataset:
        return []
    response = sequences.dataset[RESPONSE]
    return [
        argument
        for argument, column in sequences.columns.items()
        if column == RESPONSE
        or (
            argument not in plan.program.observation_arguments
            and response.notnull().any()
            and (
                (sequences.dataset[column].astype(object) == response.astype(object)) | response.isnull()
            ).all()
        )
    ]


def refuse_unlinked_arms(batch: Batch) -> None:
    """A bandit whose arm is not the response would pass for a task in which people predict the outcome."""
    sequences, program = batch.sequences, batch.plan.program
    if RESPONSE not in sequences.dataset or not any(site.batch_shape for site in program.latents):
        return
    indices = [
        name
        for name, argument in program.arguments.items()
        if argument.kind == "integer" and name not in program.observation_arguments
    ]
    given = {*program.arguments, *batch.request.parameters.observer, *batch.request.parameters.static}
    defaults = {name: p.default for name, p in batch.request.signature.items() if name not in given}
    unfed = [name for name, default in defaults.items() if type(default) is int and default == 0]
    recoded = [name for name in indices if _mirrors_response(sequences, name)]
    if recoded:
        name, cause = recoded[0], "follows the response, but is coded differently"
    elif unfed and not indices:
        name, cause = unfed[0], "is 0 on every trial, since no column feeds it"
    else:
        return
    raise InputError(
        f"The observer's argument {name!r} {cause}. For a bandit, map both it and {RESPONSE!r} to the "
        "column of choices. If people predict the outcome, give Choice(arms=False)."
    )


def _mirrors_response(sequences: Sequences, argument: str) -> bool:
    if argument not in sequences.columns:
        return False
    both = sequences.dataset[[sequences.columns[argument], RESPONSE]].reset_coords(drop=True)
    pairs = both.to_dataframe().dropna().drop_duplicates()
    return len(pairs) > 1 and bool((pairs.nunique() == len(pairs)).all())
