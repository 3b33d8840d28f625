"""A model evaluated at given values of its sites, and a belief that is held as masses on such points.

The forward algorithm has a point for each joint value of the discrete sites, and many sequences. The particle
filter has one sequence, and its points come in islands. Either way the last axis holds separate beliefs.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.engines.interface import BELIEF, Blend, Needs, Statistic
from surprise_ppl.engines.nodes.conditioning import (
    IMPOSSIBLE,
    NodeBelief,
    NodeConditioning,
    Nodes,
    Weighted,
    circular_moments,
    discrete_summary,
    integral,
    marginal,
    times,
    weighted,
)
from surprise_ppl.engines.nodes.space import (
    Points,
    Space,
    choices_of,
    count_of,
    density_of,
    floored,
    is_ruled_out,
    joint_values,
    log_zero,
)
from surprise_ppl.model.distributions import VALUE
from surprise_ppl.model.graph import apply_at_zero
from surprise_ppl.model.sites import Site
from surprise_ppl.model.trial import Fault, Finding, Trial
from surprise_ppl.numerics.arrays import anywhere, cheap_total

type Read = Callable[..., list[Any]]  # It gives the values of slots.

_FEW_CLASSES = 8  # Selecting among so few vectorises, and gathering does not.
_UNDEFINED = Fault("The model's density is NaN or infinite for a value of the latents that the belief allows")


def at_points[Result](trial: Trial, points: Points, compute: Callable[[Read], Result]) -> Result:
    """Results have the axes (*own, points, sequences)."""
    graph = trial.program.graph

    def at(point: Points) -> Result:
        return trial.model.per_sequence(
            lambda known: compute(lambda *slots: graph.evaluate(slots, known, point, apply_at_zero))
        )

    return jax.vmap(at, out_axes=-2, axis_size=count_of(points))(dict(points))


def log_of(mass: Array) -> Array:
    return jnp.where(mass > 0, jnp.log(jnp.where(mass > 0, mass, 1)), log_zero(mass))


def log_elements(read: Read, site: Site, trial: Trial) -> Array:
    """The log density of each element. Probabilities are read as they are, since NumPyro clips 0 and 1."""
    if site.kind in (dist.BernoulliProbs, dist.CategoricalProbs):
        probs, value = read(site["probs"], site.value)
        logs = log_of(jnp.stack([1 - probs, probs], axis=-1) if site.kind is dist.BernoulliProbs else probs)
        if logs.shape[-1] > _FEW_CLASSES:
            return jnp.take_along_axis(logs, value.astype(int)[..., None], axis=-1, mode="clip")[..., 0]
        return sum((jnp.where(value == at, logs[..., at], 0) for at in range(logs.shape[-1])), jnp.zeros(()))
    bounds = [one.holds for one in site.validities if one.part == VALUE and one.holds in trial.program.forms]
    logs, *inside = read(density_of(site)["log_density"], *bounds)
    for holds in inside:
        logs = jnp.where(holds, logs, -jnp.inf)
    return jnp.maximum(logs, log_zero(logs))


def log_density(trial: Trial, sites: Sequence[Site], points: Points) -> Array:
    """Of these sites together, as (points, sequences), with their scales and masks."""
    result = jnp.zeros((count_of(points), trial.observed.shape[-1]))
    elements = at_points(
        trial, points, lambda read: [log_elements(read, one, trial).ravel() for one in sites]
    )
    for site, logs in zip(sites, elements, strict=True):
        weight = trial.weight(site).reshape(len(logs), 1, -1)
        result += cheap_total(jnp.where(weight != 0, weight * logs, 0))
    return result


def violations(trial: Trial, sites: Iterable[Site], points: Points) -> list[Finding]:
    """Parameters that read a latent, and are invalid at some point."""
    found = []
    for site in sites:
        for part, requirement, holds in site.validities:
            if part != VALUE and holds in trial.program.forms:
                broken = ~at_points(trial, points, lambda read, slot=holds: read(slot)[0]).all(axis=-2)  # type: ignore[misc]
                fault = Fault(f"The {part} of {site.described} must be {requirement}, whatever the latents")
                found.append((fault, anywhere(broken & (trial.weight(site) != 0))))
    return found


def plain_nodes(log_prior: Any) -> Nodes:
    """Points whose densities are masses."""
    return Nodes(jnp.zeros(()), jnp.zeros(()), log_prior, jnp.zeros(()))


def normalised(log_mass: Array) -> Weighted:
    return weighted(plain_nodes(None), log_mass)


class PointConditioning(NodeConditioning):
    """Log masses have the axes (points, 1, last). On the middle axis, discrete locals are summed out.

    `log_last` is the belief before this trial's hazard.
    """

    def __init__(
        self,
        needs: Needs,
        trial: Trial,
        points: Points,
        summed: Sequence[Site],
        log_belief: Array,
        log_prior: Array,
        log_last: Array,
    ) -> None:
        self._summed, self._log_last, self._rows = summed, log_last, len(log_belief)
        self._points = joint_values(summed, points)
        self._log_locals = self._arranged(log_density(trial, summed, self._points))
        self._log_joint = self._with_locals(trial)
        belief = NodeBelief(plain_nodes(log_prior), log_belief, None, None)
        log_likelihood = jnp.where(trial.observed, _sum_out(self._log_joint), 0)
        super().__init__(Space(trial.program), needs, belief, trial, log_likelihood, jnp.asarray(False))

    def _arranged(self, values: Array) -> Array:
        columns = math.prod(choices_of(self._summed))
        return values.reshape(*values.shape[:-2], columns, self._rows, -1).swapaxes(-2, -3)

    def _with_locals(self, trial: Trial) -> Array:
        return self._log_locals + self._arranged(log_density(trial, trial.program.observed, self._points))

    def value(self, slot: int) -> Array:
        return self._arranged(
            at_points(self.trial, self._points, lambda read: jnp.asarray(read(slot)[0], float))
        )

    @property
    def _negligible_mass(self) -> float:
        return 0.0

    @cached_property
    def unmixed(self) -> list[Weighted]:
        return [normalised(self._log_last + added) for added in (0, self._log_likelihood)]

    def log_evidence(self, under: str = "belief") -> Array:
        if under == "last" and self._needs.mixes:
            return self.unmixed[1].log_normaliser - self.unmixed[0].log_normaliser
        return super().log_evidence(under)

    def joined(self, blend: Blend, trial: Trial) -> Weighted:
        return normalised(self.density(blend).log_density + floored(_sum_out(self._with_locals(trial))))

    def prediction(self, blend: Blend) -> Array:
        density, mass = density_of(self._site), self.density(blend).mass
        mass = mass * jnp.exp(self._log_locals) if self._summed else mass
        if not (circle := self._circle()):
            return integral(times(mass, self.value(density["mean"])))
        parts = times(mass, self.value(density["resultant"])), self.value(density["mean"]), *circle
        if mass.shape[-1] != self.trial.observed.shape[-1]:  # Islands share a side of the circle's cut.
            return circular_moments(*parts)[0]
        return jax.vmap(circular_moments, -1, -1)(*(part[..., None, :] for part in parts))[0][..., 0, :]

    def local_summary(self, site: str, statistic: Statistic) -> Array:
        (local,) = (one for one in self._summed if one.name == site)
        mass = cheap_total(normalised(self.density(BELIEF).log_density + floored(self._log_joint)).mass)
        return discrete_summary(self.trial, local, marginal(mass, self._summed, local), statistic)

    def findings(self, blend: Blend) -> list[Finding]:
        program, observed = self.trial.program, self.trial.observed
        undefined = ~(integral(jnp.where(self.density(BELIEF).mass > 0, self._log_joint, 0)) < jnp.inf)
        found = violations(self.trial, program.trial_locals + program.observed, self._points)
        found += [(_UNDEFINED, undefined), (IMPOSSIBLE, is_ruled_out(self.log_evidence()))]
        return [(fault, self.in_any_island(flag) & observed) for fault, flag in found]

    def in_any_island(self, flags: Array) -> Array:
        return flags if flags.shape == self.trial.observed.shape else flags.any()[None]


def _sum_out(log_joint: Array) -> Array:
    return log_joint if log_joint.shape[1] == 1 else jax.nn.logsumexp(log_joint, axis=1, keepdims=True)
