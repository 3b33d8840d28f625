"""Choosing the engine for a model."""

import functools

from surprise_ppl.engines.conjugate.engine import ConjugateEngine
from surprise_ppl.engines.conjugate.pairing import NotConjugateError
from surprise_ppl.engines.interface import Engine
from surprise_ppl.engines.model.program import Program
from surprise_ppl.errors import InputError, suggest

ENGINES = ("auto", "conjugate")


@functools.lru_cache(maxsize=256)
def choose_engine(program: Program, requested: str) -> Engine:
    if requested not in ENGINES:
        raise InputError(f"There is no engine {requested!r}. {suggest(requested, ENGINES)}")
    try:
        return ConjugateEngine.of(program)
    except NotConjugateError as reason:
        raise InputError(
            f"The model is not conjugate, and only conjugate models can run: {reason}."
        ) from None
