"""Interval arithmetic over a model, which bounds what its density does between the nodes of a mesh.

Nodes miss a peak when a value inside the model turns between two of them: a residual passes through
zero, or a mixture's component reaches its top. Such a value is smooth even where the density is flat, so
its own values on the nodes show where it turns. There it is widened to an interval, and the interval is
carried on to the density. Everywhere else a value stays a point. Starting from whole boxes instead would
overestimate wherever large terms cancel, as they do in most log densities.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from surprise_ppl.model.graph import Form, Graph, Slot, Step, find_forms, latent_marker

type Turn = Literal["zero", "wave", "threshold", "corner", "exponent", "sigmoid", "component"]

# The primitives behind which a peak can hide, by the way in which each one hides it.
_TURNS: dict[str, Turn] = {
    **dict.fromkeys(("square", "abs"), "zero"),
    **dict.fromkeys(("sin", "cos"), "wave"),
    **dict.fromkeys(("lt", "le", "gt", "ge"), "threshold"),
    **dict.fromkeys(("max", "min"), "corner"),
    **dict.fromkeys(("exp", "exp2", "expm1"), "exponent"),
    **dict.fromkeys(("logistic", "tanh", "erf", "erfc", "atan"), "sigmoid"),
    **dict.fromkeys(("reduce_max", "logaddexp", "logsumexp"), "component"),
}
# These functions are monotonic, which their insides would not show.
_MONOTONIC_CALLS = ("logaddexp", "logsumexp", "xlogy", "xlog1py", "log_ndtr")
_RESOLVED = 1.0  # The nodes see a turn in an exponent if they come this near to it.
_COORDINATES = "<coordinates>"


class Stencil(Protocol):
    """What neighbouring nodes show of a value. Nodes are on the last axis."""

    def extremes(self, values: Array) -> tuple[Array, Array]:
        """The least and the greatest value among each node and its neighbours."""

    def overshoot(self, values: Array) -> Array:
        """How far a smooth peak beside each node could rise above the nodes."""

    def crossings(self, values: Array) -> Array:
        """Whether the value passes through zero beside each node. A jump across zero does not count."""

    def steps(self, values: Array) -> Array:
        """The change from each node to its neighbours, with a new first axis for the directions."""


class Interval(NamedTuple):
    """A value at the nodes, and its bounds beside them. The bounds are None if it is never widened."""

    value: Array
    low: Array | None = None
    high: Array | None = None

    @property
    def ends(self) -> tuple[Array, Array]:
        return (self.value, self.value) if self.low is None or self.high is None else (self.low, self.high)

    def widened(self, where: Array, low: Array | float, high: Array | float) -> Interval:
        least, most = self.ends
        return Interval(
            self.value,
            jnp.where(where, jnp.fmin(least, low), least),
            jnp.where(where, jnp.fmax(most, high), most),
        )

    def only(self, where: Array) -> Interval:
        """The interval here, and a point elsewhere."""
        return Interval(self.value, *(jnp.where(where, end, self.value) for end in self.ends))

    def beyond(self, least: Array, most: Array) -> Array:
        """How far it reaches outside this range."""
        low, high = self.ends
        return jnp.fmax(high - most, least - low)


class Enclosure(NamedTuple):
    outputs: list[Interval]
    unresolved: Array  # The nodes beside which an exponent or a sigmoid turns unseen.
    steepness: Array  # For each direction and node, how fast the values that turn there change.


class PointFunction:
    """A function of continuous coordinates and a hypothesis, as a flat list of primitives."""

    def __init__(
        self, function: Callable[[Array, Array], Sequence[Array]], point: Array, hypothesis: Array
    ) -> None:
        traced = jax.make_jaxpr(lambda at, held: function(latent_marker.bind(at, name=_COORDINATES), held))
        self.graph, constants = Graph.of(traced(point, hypothesis), whole=_MONOTONIC_CALLS)
        self.known = dict(zip(self.graph.constants, constants, strict=True))
        self.forms: dict[Slot, Form] = find_forms(self.graph)
        self.steps = self.graph.needed_for(self.graph.outputs)[0]

    def turn(self, step: Step) -> Turn | None:
        """How a peak could hide behind this step, if one could."""
        varying = [self.forms[slot] for slot in step.inputs if slot in self.forms]
        if not varying or not jnp.issubdtype(self.graph.types[step.inputs[0]].dtype, jnp.floating):
            return None
        exponent = self.graph.number(step.inputs[1]) if step.name == "pow" else None
        exponent = step.params["y"] if step.name == "integer_pow" else exponent
        if (exponent and exponent % 2 == 0) or (step.name == "mul" and step.inputs[0] == step.inputs[1]):
            return "zero"
        turn = _TURNS.get(step.called(_MONOTONIC_CALLS) or step.name)
        if turn == "exponent" and self._is_shifted(step.inputs[0]):
            return None
        return turn

    def _is_shifted(self, slot: Slot) -> bool:
        """Whether it is a − max(a) in a log-sum-exp or a softmax, whose `a` is widened at the maximum."""
        step = self.graph.producers.get(slot)
        if not step or step.name != "sub":
            return False
        step = self.graph.producers.get(step.inputs[-1])
        while step and step.name == "broadcast_in_dim":
            step = self.graph.producers.get(step.inputs[-1])
        return bool(step and step.name == "stop_gradient")

    def evaluate(self, slots: Sequence[Slot], point: Array, hypothesis: Array) -> list[Array]:
        known = {**self.known, self.graph.inputs[1]: hypothesis}
        return self.graph.evaluate(slots, known, {_COORDINATES: point})

    def enclose(self, points: Array, hypotheses: Array, stencil: Stencil) -> Enclosure:
        """The outputs at these nodes, which are on the last axis, and their bounds beside them."""
        return _Interpreter(self, points, hypotheses, stencil).run()


class _Interpreter:
    def __init__(self, function: PointFunction, points: Array, hypotheses: Array, stencil: Stencil) -> None:
        self.function, self.stencil = function, stencil
        # A value that is the same at every node is held as it is, and any other as an Interval.
        self.values: dict[Slot, Any] = {**function.graph.literals, **function.known}
        self.values.update(zip(function.graph.inputs, map(Interval, (points, hypotheses)), strict=True))
        self.unresolved, self.steepness = jnp.zeros(points.shape[-1], bool), jnp.zeros_like(points)

    def run(self) -> Enclosure:
        for step in self.function.steps:
            operands = {slot: self.values[slot] for slot in step.inputs}
            if step.primitive is latent_marker:
                results: Sequence[Any] = list(operands.values())
            elif any(isinstance(operand, Interval) for operand in operands.values()):
                results = self._step(step, operands)
            else:
                results = step.apply([operands[slot] for slot in step.inputs])
            self.values.update(zip(step.outputs, results, strict=True))
        outputs = [self._at_nodes(self.values[slot]) for slot in self.function.graph.outputs]
        return Enclosure(outputs, self.unresolved, self.steepness)

    def _at_nodes(self, operand: Any) -> Interval:
        if isinstance(operand, Interval):
            return operand
        nodes = len(self.unresolved)
        return Interval(jnp.broadcast_to(jnp.asarray(operand)[..., None], (*jnp.shape(operand), nodes)))

    def _step(self, step: Step, operands: dict[Slot, Any]) -> Sequence[Interval]:
        turn, forms = self.function.turn(step), self.function.forms
        varying = [slot for slot in operands if slot in forms]
        if turn == "wave":
            return [self._wave(step, operands[step.inputs[0]])]
        if turn in ("threshold", "corner"):
            first, second = (self._at_nodes(operands[slot]) for slot in step.inputs)
            meet = self._nears_zero(first.value - second.value, all(forms[s].affine for s in varying))
            for slot in varying:
                operands[slot] = operands[slot].widened(meet, *self.stencil.extremes(operands[slot].value))
        elif turn == "zero":
            operand = operands[step.inputs[0]]
            operands[step.inputs[0]] = operand.widened(
                self._nears_zero(operand.value, forms[step.inputs[0]].affine), 0, 0
            )
        elif turn:
            for slot in varying:
                operands[slot] = self._exponent(operands[slot], turn, forms[slot].affine)
                if turn == "component":  # The sum that follows a maximum reads the same slot.
                    self.values[slot] = operands[slot]

        results = _bounded(step, operands, through_zero=turn == "zero")
        if turn == "corner":
            return [self._unless_seen(results[0], margin=False)]
        if step.name == "select_n" and step.inputs[0] in forms and results[0].low is not None:
            # The branch that a node takes keeps its own interval, whatever becomes of the switch.
            (taken,) = _bounded(
                step, operands | {step.inputs[0]: Interval(operands[step.inputs[0]].value)}, False
            )
            return [self._unless_seen(results[0], margin=True).widened(jnp.asarray(True), *taken.ends)]
        if step.name == "convert_element_type" and self.function.graph.types[step.inputs[0]].dtype == bool:
            return [self._unless_seen(results[0], margin=True)]
        return results

    def _unless_seen(self, result: Interval, margin: bool) -> Interval:
        """A kink or a jump that the nodes see hides nothing, and takes no value between its two sides."""
        if result.low is None or result.value.dtype == bool:
            return result
        least, most = self.stencil.extremes(result.value)
        return result.only(result.beyond(least, most) > margin * (most - least))

    def _note(self, turns: Array, values: Array) -> None:
        """The box should be split in the direction along which the values that turn change fastest."""
        steps = jnp.nan_to_num(self.stencil.steps(values), posinf=0) * jnp.where(turns, 1, 1e-6)
        self.steepness = jnp.maximum(self.steepness, steps.reshape(len(steps), -1, steps.shape[-1]).max(1))

    def _nears_zero(self, values: Array, affine: bool) -> Array:
        near = self.stencil.crossings(values)
        if not affine:  # It may touch zero and turn back.
            near |= self.stencil.overshoot(-jnp.abs(values)) > jnp.abs(values)
        self._note(near, values)
        return near

    def _exponent(self, operand: Interval, turn: Turn, affine: bool) -> Interval:
        """These arguments have a natural unit, so a turn that the nodes miss by less hides nothing."""
        if operand.low is None and affine and turn != "sigmoid":
            return operand
        value, (least, most) = operand.value, self.stencil.extremes(operand.value)
        hidden = operand.beyond(least, most) > _RESOLVED
        operand = operand.only(hidden)
        if not affine:
            rise = jnp.where(hidden, 0, self.stencil.overshoot(value))
            operand = operand.widened(peaks := rise > 4 * _RESOLVED, value, most + rise)
            hidden |= peaks
        if turn == "sigmoid":
            steep = self.stencil.crossings(value) & (most - least > 8 * _RESOLVED)
            operand, hidden = operand.widened(steep, least, most), hidden | steep
        self.unresolved |= hidden.reshape(-1, hidden.shape[-1]).any(axis=0)
        self._note(hidden, value)
        return operand

    def _wave(self, step: Step, angle: Interval) -> Interval:
        """A sine or a cosine reaches ±1 where its slope passes through zero."""
        phase = angle.value - (jnp.pi / 2 if step.name == "sin" else 0)
        (result,) = _bounded(step, {step.inputs[0]: angle}, through_zero=False)
        turns, top = self.stencil.crossings(jnp.sin(phase)), jnp.sign(result.value)
        low, high = angle.ends
        skipped = (self.stencil.steps(angle.value).max(axis=0) > jnp.pi / 2) | (high - low > jnp.pi / 2)
        self._note(turns | skipped, angle.value)
        return result.widened(turns, top, top).widened(skipped, -1, 1)


def _bounded(step: Step, operands: dict[Slot, Any], through_zero: bool) -> list[Interval]:
    """The step's results, bounded by their values at the ends of the operands' intervals."""
    varying = {slot: operand for slot, operand in operands.items() if isinstance(operand, Interval)}

    @functools.partial(jax.vmap, in_axes=-1, out_axes=-1)
    def apply(at: dict[Slot, Array]) -> Sequence[Array]:
        return step.apply([at.get(slot, operands[slot]) for slot in step.inputs])

    values = {slot: operand.value for slot, operand in varying.items()}
    results = apply(values)
    wide = {slot: operand.ends for slot, operand in varying.items() if operand.low is not None}
    if not wide:
        return [Interval(result) for result in results]
    if step.name == "stop_gradient":  # The shift of a log-sum-exp cancels, and this one can't overflow.
        ((_, high),) = wide.values()
        return [Interval(results[0], high, high)]
    if step.name == "dot_general":
        return [Interval(results[0], *_product_bounds(step, operands, varying))]

    if step.name == "select_n":
        corners = [(choice, *[end] * (len(wide) - 1)) for choice in (0, 1) for end in (0, 1)]
    elif len(wide) <= 2 and step.name not in ("add", "concatenate", "stack"):
        corners = list(itertools.product((0, 1), repeat=len(wide)))
    else:
        corners = [(0,) * len(wide), (1,) * len(wide)]
    tried = [
        apply(values | {slot: ends[end] for (slot, ends), end in zip(wide.items(), corner, strict=True)})
        for corner in dict.fromkeys(corners)
    ]
    if through_zero:
        tried.append(apply(values | {slot: jnp.clip(0, *ends) for slot, ends in wide.items()}))
    return [
        Interval(result, functools.reduce(jnp.fmin, found), functools.reduce(jnp.fmax, found))
        for result, *found in zip(results, *tried, strict=True)
    ]


def _product_bounds(step: Step, operands: dict[Slot, Any], varying: dict[Slot, Interval]) -> list[Array]:
    """Of a matrix product, from (a ± r)(b ± s) ⊂ ab ± (|a|s + r(|b| + s))."""

    @functools.partial(jax.vmap, in_axes=-1, out_axes=-1)
    def bounds(ends: dict[Slot, tuple[Array, Array]]) -> list[Array]:
        pairs = [ends.get(slot, (operands[slot],) * 2) for slot in step.inputs]
        (a, r), (b, s) = (((low + high) / 2, (high - low) / 2) for low, high in pairs)
        (centre,), (first,), (second,) = map(step.apply, ([a, b], [abs(a), s], [r, abs(b) + s]))
        return [centre - first - second, centre + first + second]

    return bounds({slot: operand.ends for slot, operand in varying.items()})
