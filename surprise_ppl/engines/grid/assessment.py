"""Judging whether a mesh resolves every integral that a trial needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.engines.grid.hidden_peaks import Suspect, hidden_mass
from surprise_ppl.engines.grid.mesh import lobatto
from surprise_ppl.engines.interface import BELIEF, POSTERIOR, SCALED_LIKELIHOOD, Blend, Demands
from surprise_ppl.engines.nodes.belief import (
    CLEARLY_DIVERGENT,
    Nodes,
    integral,
    rim_share,
    rim_tolerance,
    times,
)
from surprise_ppl.engines.nodes.encounter import NodeEncounter, densities_used
from surprise_ppl.engines.nodes.space import is_ruled_out
from surprise_ppl.engines.predictive import possible_outcomes, supposing
from surprise_ppl.numerics.arrays import total


class Assessment(NamedTuple):
    error: Array  # (axes, boxes), as a share of the integral
    massive: Array  # the boxes that matter
    out_of_reach: Array  # a belief has mass beyond the rim
    improper: Array
    divergent: Array


class _Integrands:
    """Each is scaled so that an error in its sum is of the size that the outputs feel."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.values: list[Array] = []

    def add(self, integrand: Array, counts: Array | bool = True, relative: bool = False) -> Array:
        """Returns whether it runs off the rim. If it clearly does, no mesh would resolve it."""
        share, size = rim_share(self._nodes, integrand), integral(jnp.abs(integrand))
        wanted = counts & (share < CLEARLY_DIVERGENT) & (size > 0)
        self.values.append(jnp.where(wanted, integrand / (size if relative else jnp.maximum(size, 1)), 0))
        return counts & (share * jnp.minimum(size, 1) > rim_tolerance(integrand))


def assess(
    encounter: NodeEncounter,
    blend: Blend,
    values: list[Array],
    steepness: Array,
    demands: Demands,
    order: int,
    tolerance: float,
) -> Assessment:
    """`values` are the elements of the latent sites, on the nodes. `steepness` is the likelihood's."""
    mesh, nodes = encounter.before.layout, encounter.nodes
    dimensions = len(mesh.low)
    has_tails = set(encounter.space.extents) != {"bounded"}
    integrands = _Integrands(encounter.nodes)
    used = densities_used(demands)
    beyond = {density: integrands.add(encounter.density(density).mass) for density in dict.fromkeys(used)}
    for density in encounter.unmixed if demands.mixes else ():
        integrands.add(density.mass)
    improper = beyond.get(SCALED_LIKELIHOOD, jnp.zeros(1, bool))
    out_of_reach = beyond[BELIEF] | beyond[POSTERIOR]

    def add_divergence(first: Blend, second: Blend, counts: Array | bool = True) -> Array:
        p, q = encounter.density(first), encounter.density(second)
        ratio = q.log_density - p.log_density
        return integrands.add(times(p.mass, jnp.where(is_ruled_out(ratio), 0, ratio)), counts)

    divergent = jnp.zeros(1, bool)
    add_divergence(POSTERIOR, BELIEF)
    if demands.scaled_likelihood:
        divergent |= add_divergence(BELIEF, SCALED_LIKELIHOOD, ~improper)
    if demands.bound:
        divergent |= add_divergence(SCALED_LIKELIHOOD, BELIEF, ~improper)
    if not has_tails:  # on a bounded support they are finite, so the nodes fell short
        out_of_reach, divergent = out_of_reach | divergent, jnp.zeros(1, bool)
    if demands.prediction:
        means = encounter.means.reshape(-1, *encounter.nodes.rim.shape)
        integrands.add(times(encounter.density(BELIEF).mass, total(means)), relative=True)
    if demands.predictive and dimensions == 1:
        integrands.values.append(_predictive_integrands(encounter, blend))
    first_error, first_massive = _errors(integrands.values, dimensions, order, tolerance)

    # Where the rule moves is known only once the rest is resolved.
    settled = (first_error.max() <= tolerance) & ~((improper | divergent) & demands.must_scale)
    integrands, mass = _Integrands(encounter.nodes), encounter.density(blend).mass
    out_of_reach |= integrands.add(mass, settled)
    for value in values if demands.moments else ():
        deviation = value - integral(times(mass, value))
        integrands.add(times(mass, value), settled, relative=True)
        integrands.add(times(mass, deviation**2), settled, relative=True)
    error, massive = _errors(integrands.values, dimensions, order, tolerance)

    def suspect(density: Blend, counts: Array | bool) -> Suspect:
        flat = demands.reference == "flat" and (demands.must_scale or density is SCALED_LIKELIHOOD)
        parts = encounter.density(density).log_density, encounter.ceiling(density)
        log_density, ceiling = (jnp.where(counts, part, -jnp.inf) for part in parts)
        return Suspect(log_density, ceiling, nodes.log_prior * (not flat))

    suspects = [suspect(density, ~runs_off) for density, runs_off in beyond.items()]
    if blend is not POSTERIOR:
        suspects.append(suspect(blend, settled))
    assert encounter.before.ceilings
    steepness = jnp.maximum(steepness, encounter.before.ceilings.steepness[..., 0])
    hidden = hidden_mass(encounter.space, mesh, nodes.position, nodes.log_volume, suspects, steepness)
    return Assessment(
        jnp.maximum(jnp.maximum(first_error, error), hidden),
        first_massive | massive,
        out_of_reach,
        improper,
        divergent,
    )


def _predictive_integrands(encounter: NodeEncounter, blend: Blend) -> Array:
    """A row for each outcome that the trial might have had."""

    def row(outcome: Array, log_weight: Array) -> Array:
        joint = encounter.joined(BELIEF, supposing(encounter.trial, outcome))
        return jnp.nan_to_num(joint.mass * jnp.exp(joint.log_normaliser + log_weight), posinf=0)

    return jax.vmap(row)(*possible_outcomes(encounter, encounter.trial, blend)) * encounter.trial.observed


def _errors(integrands: list[Array], dimensions: int, order: int, tolerance: float) -> tuple[Array, Array]:
    """From the highest Legendre coefficients along each axis, which measure what a box fails to resolve."""
    values = jnp.concatenate([rows.reshape(-1, *rows.shape[-3:-1]) for rows in integrands])
    count, _, boxes = values.shape
    mass = total(jnp.abs(values).swapaxes(0, 1))
    errors = []
    for axis in range(dimensions):
        lines = values.reshape(count, order**axis, order, -1).transpose(2, 0, 1, 3)
        top = jnp.abs(jnp.tensordot(lobatto(order).roughness, lines, 1)).reshape(2, count, -1, boxes)
        rough = total((top[0] + top[1]).swapaxes(0, 1))
        # Quadrature has twice the order of interpolation. In one dimension we can afford not to count on it.
        errors.append(rough if dimensions == 1 else rough * jnp.minimum(2 * rough / (mass + 1e-30), 1))
    return jnp.stack(errors).max(axis=1), mass.max(axis=0) > 10 * tolerance
