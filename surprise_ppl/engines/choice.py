"""Choosing the cheapest engine that is exact enough for a model."""

import functools
from collections.abc import Callable
from typing import Any

from surprise_ppl.engines.conjugate.engine import ConjugateEngine
from surprise_ppl.engines.conjugate.mixtures.engine import MixtureEngine
from surprise_ppl.engines.conjugate.pairing import NotConjugateError
from surprise_ppl.engines.grid.engine import Grid, GridEngine, grid_obstacle
from surprise_ppl.engines.interface import Engine, Mixing
from surprise_ppl.engines.nodes.space import Space
from surprise_ppl.engines.particles.engine import ParticleEngine, Particles, particle_obstacle
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.model.program import Program

type EngineChoice = str | Grid | Particles
type Traced = tuple[Program, list[Any]]

_GRID_IS_CHEAP = 2  # continuous dimensions
_NAMED: dict[str, EngineChoice] = {
    "auto": "auto",
    "conjugate": "conjugate",
    "grid": Grid(),
    "particles": Particles(),
}


def engine_choice(given: Any) -> EngineChoice:
    if isinstance(given, Grid | Particles):
        return given
    if not (isinstance(given, str) and given in _NAMED):
        raise InputError(f"There is no engine {given!r}. {suggest(given, _NAMED)}")
    return _NAMED[given]


def choose_engine(
    choice: EngineChoice, plain: Traced, with_densities: Callable[[], Traced], mixing: Mixing | None
) -> tuple[Engine, Traced]:
    """The engine, and the tracing of the model that it runs on."""
    reason = "it was asked for"
    if isinstance(choice, str):
        found = _conjugate(plain[0])
        if not isinstance(found, str):
            return MixtureEngine(found.pairing, mixing.components) if mixing else found, plain
        if choice == "conjugate":
            raise InputError(f'The model is not conjugate: {found}. Use engine="auto".')
        reason = f"the model is not conjugate, as {found}"
    if mixing and mixing.components == 1:
        raise InputError(
            f"The reduced Bayesian model, which has one component, needs the conjugate engine. "
            f"Another would run because {reason}. "
            "It can run ChangePoint exactly, if you leave `components` out."
        )
    traced = with_densities()
    return _numerical(traced[0], choice, reason), traced


@functools.lru_cache(maxsize=256)
def _conjugate(program: Program) -> ConjugateEngine | str:
    try:
        return ConjugateEngine.of(program)
    except NotConjugateError as reason:
        return str(reason)


@functools.lru_cache(maxsize=256)
def _numerical(program: Program, choice: EngineChoice, reason: str) -> Engine:
    space = Space(program)
    grid = choice if isinstance(choice, Grid) else Grid()
    no_grid, no_particles = grid_obstacle(space, grid), particle_obstacle(space)
    if isinstance(choice, Grid) and no_grid:
        raise InputError(f'The grid engine can\'t run this model: {no_grid}. Use engine="particles".')
    if isinstance(choice, Grid):
        return GridEngine(space, reason, None, choice)
    if no_particles and (no_grid or isinstance(choice, Particles)):
        also = f" Nor can the grid: {no_grid}." if no_grid else ' Use engine="grid".'
        raise InputError(f"The particle engine can't run this model: {no_particles}.{also}")
    if isinstance(choice, Particles):
        return ParticleEngine(space, reason, None, choice)
    if not no_grid and len(space.extents) > _GRID_IS_CHEAP and not (no_particles or space.choices):
        no_grid = f"a grid in {len(space.extents)} dimensions would be slower"
    why = no_grid or "the grid could not resolve it"
    particles = ParticleEngine(space, f"{reason}, and {why}", None, Particles())
    return particles if no_grid else GridEngine(space, reason, None if no_particles else particles, grid)
