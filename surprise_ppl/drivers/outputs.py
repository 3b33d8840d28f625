"""Which outputs a request computes."""

from collections.abc import Sequence

from surprise_ppl.engines.interface import BY_BLOCK, Engine, Reference
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.measures import available_measures, statistics_of
from surprise_ppl.model.program import Program
from surprise_ppl.rules import Rule

ERROR_SUFFIX = "_se"
SAMPLE_SIZE = "ess"


def choose_outputs(
    asked: Sequence[str] | None, program: Program, engine: Engine, rule: Rule, reference: Reference
) -> tuple[str, ...]:
    """The measures to compute. An engine that samples adds their errors and its sample size itself."""
    if rule.works_by_block and (reason := engine.refusals.get(BY_BLOCK)):
        raise InputError(f"{type(rule).__name__} can't run on the {engine.name} engine: {reason}.")
    if asked is None:
        return tuple(
            name
            for name in _defaults(program, engine, rule, reference)
            if name not in {*engine.refusals, *engine.costly}
        )
    available = available_measures(program.latents)
    names = []
    for name in asked:
        base = name if name in available else str(name).removesuffix(ERROR_SUFFIX)
        if base not in available:
            raise InputError(f"There is no output {name!r}. {suggest(name, available)}")
        if (base != name or name == SAMPLE_SIZE) and not engine.islands:
            raise InputError(f"The {engine.name} engine draws no samples, so it has no output {name!r}.")
        if reason := available[base].obstacle(program):
            raise InputError(f"This model has no output {name!r}: {reason}.")
        if base in engine.refusals:
            raise InputError(f"The {engine.name} engine can't give {name!r}: {engine.refusals[base]}.")
        names.append(base)
    if "gamma" in names and not rule.has_gamma:
        raise InputError(f"The rule {type(rule).__name__} has no output 'gamma'. Try 'learning_rate'.")
    return tuple(name for name in dict.fromkeys(names) if name != SAMPLE_SIZE)


def _defaults(program: Program, engine: Engine, rule: Rule, reference: Reference) -> list[str]:
    defined = reference == "prior" or rule.needs_scaled_likelihood or not engine.flat_is_improper
    return [
        "shannon",
        "bayesian",
        *["confidence_corrected"] * defined,
        *["gamma"] * rule.has_gamma,
        "prediction",
        *(
            f"{site.name}_{name}"
            for site in program.latents
            for name in statistics_of(site)
            if name != "mode"
        ),
    ]
