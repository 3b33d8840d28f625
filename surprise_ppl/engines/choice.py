"""Choosing the cheapest engine that is exact enough for a model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from surprise_ppl.engines.conjugate.change_points import MixtureEngine
from surprise_ppl.engines.conjugate.exact import ConjugateEngine
from surprise_ppl.engines.conjugate.family import NotConjugateError
from surprise_ppl.engines.conjugate.kalman import kalman_engine
from surprise_ppl.engines.forward import forward_engine
from surprise_ppl.engines.grid.moving import MovingGridEngine, moving_grid_obstacle
from surprise_ppl.engines.grid.refinement import Grid, GridEngine, grid_obstacle
from surprise_ppl.engines.interface import MIX, Engine
from surprise_ppl.engines.nodes.space import Space, local_obstacle
from surprise_ppl.engines.particles.importance import ParticleEngine, Particles, particle_obstacle
from surprise_ppl.engines.particles.moving import particle_filter
from surprise_ppl.errors import InputError, suggest
from surprise_ppl.model.functions import Query
from surprise_ppl.model.program import Program

type EngineChoice = str | Grid | Particles
type Traced = tuple[Program, list[Any]]

_GRID_IS_CHEAP = 2  # Up to this many continuous dimensions, the grid is quicker than particles.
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
    choice: EngineChoice,
    read: Callable[[bool], Traced],
    rule: str,
    queries_of: Callable[[Program], frozenset[Query]],
    refusal: Callable[[Engine, Program], str | None],
) -> tuple[Engine, Traced]:
    """The engine, and the tracing of the model that it runs on.

    `read` traces the model, with its densities or without. `queries_of` gives what the rule asks of an
    engine, and `refusal` says why an engine can't run the rule.
    """
    read = functools.cache(read)
    reason, traced = "it was asked for", read(False)
    if not traced[0].is_static:
        return _choose_moving(choice, read, rule, queries_of, refusal)
    if isinstance(choice, str):
        found: Engine | str = _conjugate(traced[0])
        if isinstance(found, ConjugateEngine):
            for mix in (query for query in queries_of(traced[0]) if query.name == MIX):
                found = MixtureEngine(found.pairing, *mix.about)
            if not (refused := refusal(found, traced[0])):
                return found, traced
            if choice == "conjugate":
                raise InputError(f'{rule} can\'t run on the conjugate engine: {refused}. Use engine="auto".')
            reason = f"{rule} can't run on the conjugate engine, as {refused}"
        elif choice == "conjugate":
            raise InputError(f'The model is not conjugate: {found}. Use engine="auto".')
        else:
            reason = f"the model is not conjugate, as {found}"
    traced = read(True)
    engine = _numerical(traced[0], choice, reason)
    if refused := refusal(engine, traced[0]):
        raise InputError(f"{rule} can't run on the {engine.name} engine: {refused}.")
    return engine, traced


class _Candidate(NamedTuple):
    """An engine for models with states or locals."""

    name: str  # What `engine=` calls it.
    title: str
    densities: bool  # Whether it runs on the tracing with densities.
    # It is given the choice and the rule's queries. It returns the engine, or why the model is not for it.
    make: Callable[[Program, EngineChoice, frozenset[Query]], Engine | str]


def _with_locals(program: Program, choice: EngineChoice, queries: frozenset[Query]) -> Engine | str:
    """Latents that stand still have their usual engines, once the locals are summed out."""
    if program.states:
        return f"site {program.states[0].name!r} moves"
    return local_obstacle(program) or _numerical(program, choice, "its locals are summed out")


def _moving_grid(program: Program, choice: EngineChoice, queries: frozenset[Query]) -> Engine | str:
    if not program.states:
        return _with_locals(program, choice, queries)
    if obstacle := moving_grid_obstacle(program, asked_for=isinstance(choice, Grid)):
        return obstacle
    if isinstance(choice, Grid):
        return MovingGridEngine.of(program, choice, None)
    particles = particle_filter(program, choice, queries)
    return MovingGridEngine.of(program, Grid(), None if isinstance(particles, str) else particles)


# The most exact comes first.
_MOVING = [
    _Candidate("conjugate", "Kalman filter", False, kalman_engine),
    _Candidate("grid", "forward algorithm", True, forward_engine),
    _Candidate("grid", "grid", True, _moving_grid),
    _Candidate("particles", "importance sampler", True, _with_locals),
    _Candidate("particles", "particle filter", True, particle_filter),
]


def _choose_moving(
    choice: EngineChoice,
    read: Callable[[bool], Traced],
    rule: str,
    queries_of: Callable[[Program], frozenset[Query]],
    refusal: Callable[[Engine, Program], str | None],
) -> tuple[Engine, Traced]:
    """The first engine that takes both the model and the rule."""
    wanted = choice if isinstance(choice, str) else type(choice).__name__.lower()
    reasons = []
    for candidate in (one for one in _MOVING if wanted in ("auto", one.name)):
        traced = read(candidate.densities)
        found = candidate.make(traced[0], choice, queries_of(traced[0]))
        if isinstance(found, str):
            reasons.append(f" The {candidate.title} can't run the model: {found}.")
        elif refused := refusal(found, traced[0]):
            reasons.append(f" The {candidate.title} can't run {rule}: {refused}.")
        else:
            return found, traced
    subject, cure = (
        ("No engine takes", "")
        if wanted == "auto"
        else (f"The {wanted} engine can't take", ' Try engine="auto".')
    )
    raise InputError(f"{subject} this model's states and locals under {rule}.{''.join(reasons)}{cure}")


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
