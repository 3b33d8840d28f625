"""The likelihood of people's responses, as a differentiable function of the fitted parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from surprise_ppl.fitting.behaviour import Behaviour, ResponseData, Source
from surprise_ppl.fitting.population import Fitted, Population
from surprise_ppl.responses.base import Scorer, delayed


class Outputs(Protocol):
    """The observer's scan, or a table that interpolates it."""

    def outputs(self, standard: Array) -> dict[str, Array]:
        """Map standardised values, (slot, sequence), to inputs, (sequence, trial, …)."""


class _Centring(NamedTuple):
    weights: Any  # each cell's weight in its subject's mean
    subject_of: Any

    def __call__(self, values: Array) -> Array:
        sums = optimization_barrier(jnp.where(self.weights > 0, self.weights * values, 0)).sum(axis=1)
        return values - jax.ops.segment_sum(sums, self.subject_of, len(sums))[self.subject_of, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """The likelihood of one variable of responses."""

    pilot_inputs: Mapping[str, Any]  # These hold a finite placeholder wherever a cell is not usable.
    usable: Any
    centring: _Centring | None
    prepared: Any
    previous: Any
    fixed: Mapping[str, Any]
    fitted: Fitted
    arguments: tuple[str, ...] = jax.tree.static()
    from_outputs: tuple[tuple[str, Source], ...] = jax.tree.static()
    scorer: Scorer = jax.tree.static()

    @classmethod
    def of(cls, data: ResponseData, fitted: Fitted, arguments: tuple[str, ...]) -> Part:
        subject_of, counts = data.layout.subject_of, np.maximum(data.layout.by_subject(data.answered), 1)
        return cls(
            data.filled_inputs,
            data.usable,
            _Centring(data.answered / counts[subject_of, None], subject_of) if data.model.centre else None,
            data.prepared,
            data.pilot.previous,
            data.fixed,
            fitted,
            arguments,
            tuple(data.from_outputs.items()),
            data.scorer,
        )

    def masked(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """Make the inputs that come from the observer, with placeholders in the cells that aren't usable."""
        inputs = {name: delayed(outputs[source], lag) for name, (source, lag) in self.from_outputs}
        return {n: jnp.where(_expanded(self.usable, v), v, self.pilot_inputs[n]) for n, v in inputs.items()}

    def given(
        self, masked: Mapping[str, Array], standard: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return what the response model reads, and its parameters on their own scales."""
        inputs = {**self.pilot_inputs, **masked}
        if self.centring:
            inputs = {name: self.centring(values) for name, values in inputs.items()}
        natural = dict(zip(self.arguments, self.fitted.natural(standard), strict=True))
        return inputs, {**self.fixed, **optimization_barrier(natural)}

    def log_density(self, inputs: Mapping[str, Array], parameters: Mapping[str, Array]) -> Array:
        return self.scorer.log_density(inputs, parameters, self.prepared)

    def draw(self, key: Array, inputs: Mapping[str, Array], parameters: Mapping[str, Array]) -> Array:
        """Draw each response given the real ones before it."""
        if not self.scorer.can_draw:
            return jnp.full(self.usable.shape, jnp.nan, float)
        past = self.scorer.past(inputs, parameters, self.prepared, self.previous)
        return self.scorer.draw(key, inputs, parameters, past)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Likelihood:
    """The log-likelihood of standardised values, (slot, sequence), with the response models' slots last.

    Its cells are (sequence, trial, variable). The optimisation barriers stop XLA from fusing, and so
    repeating, work that many trials share.
    """

    observer: Outputs
    parts: tuple[Part, ...]
    counted: Any  # the responses that are fitted

    @classmethod
    def of(cls, behaviour: Behaviour, counted: np.ndarray) -> Likelihood:
        parts = []
        for data in behaviour.parts:
            fitted, addresses = behaviour.fitted(data.variable)
            parts.append(Part.of(data, fitted, tuple(address.argument for address in addresses)))
        return jax.device_put(cls(behaviour.scan, tuple(parts), counted))

    def given(self, standard: Array, outputs: Mapping[str, Array] | None = None) -> list[Any]:
        """Return each part's inputs and parameters. The observer is run, unless its `outputs` are given."""
        sizes = [part.fitted.slots for part in self.parts]
        edges = np.cumsum([len(standard) - sum(sizes), *sizes]).tolist()
        if outputs is not None:
            masked = _masked(self.parts, outputs)
        else:
            masked = (
                _outputs(self.observer, self.parts, standard[: edges[0]]) if edges[0] else [{}] * len(sizes)
            )
        return [p.given(masked[at], standard[edges[at] : edges[at + 1]]) for at, p in enumerate(self.parts)]

    def _log_densities(self, given: list[Any]) -> Array:
        return jnp.stack([part.log_density(*own) for part, own in zip(self.parts, given, strict=True)], -1)

    def pointwise(self, standard: Array, outputs: Mapping[str, Array] | None = None) -> Array:
        return self._log_densities(self.given(standard, outputs))

    def pointwise_or_draw(self, standard: Array, draw: Array, key: Array) -> Array:
        """Score each response or, if `draw`, draw it."""
        given, keys = self.given(standard), jax.random.split(key, len(self.parts))
        return jax.lax.cond(
            draw,
            lambda: jnp.stack([part.draw(keys[at], *given[at]) for at, part in enumerate(self.parts)], -1),
            lambda: self._log_densities(given),
        )


def by_subject(likelihood: Likelihood, population: Population, coefficients: Array) -> Array:
    """Return each subject's log-likelihood, plus the part of their log prior that is not Gaussian."""
    cells = jnp.where(likelihood.counted, likelihood.pointwise(population.by_sequence(coefficients)), 0)
    sequences = optimization_barrier(cells.reshape(len(cells), -1)).sum(axis=1)
    subjects = jax.ops.segment_sum(sequences, population.subject_of, len(coefficients))
    return subjects + population.log_prior_ratio(coefficients)


def _expanded(values: Any, like: Any) -> Any:
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def _masked(parts: tuple[Part, ...], outputs: Mapping[str, Array]) -> list[dict[str, Array]]:
    return [part.masked(outputs) for part in parts]


@jax.custom_jvp
def _outputs(observer: Outputs, parts: tuple[Part, ...], standard: Array) -> Any:
    return _masked(parts, observer.outputs(standard))


@_outputs.defjvp
def _outputs_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A sequence depends only on its own few parameters, so a forward pass for each gives the Jacobian.

    That stores no history, and costs a fraction of reverse mode through the scan.
    """
    observer, parts, standard = primals

    def along(direction: Array) -> Any:
        seed = jnp.broadcast_to(direction[:, None], standard.shape)
        return jax.jvp(lambda values: _masked(parts, observer.outputs(values)), (standard,), (seed,))

    if len(standard) == 1:
        outputs, slopes = jax.tree.map(lambda values: values[None], along(jnp.ones(1)))
    else:
        outputs, slopes = jax.lax.map(along, jnp.eye(len(standard)))
    changes = jax.tree.map(lambda slope: (slope * _expanded(tangents[-1], slope)).sum(axis=0), slopes)
    return jax.tree.map(lambda values: values[0], outputs), changes
