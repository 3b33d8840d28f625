"""What a response model reads: which outputs and columns, and at which moment of the trial.

Beside the outputs of `observe` it may read `<summary>_last`: the belief as the last trial left it, which a
rule has yet to forget or to mix with the prior. On a first trial that is the prior.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from surprise_ppl.data import fold
from surprise_ppl.engines.model.graph import Graph
from surprise_ppl.engines.model.sites import Site
from surprise_ppl.engines.model.trial import PREVIOUS
from surprise_ppl.errors import InputError, listed
from surprise_ppl.responses.base import RESPONSE, Arrays, Observer, Pilot

type Timing = Literal["before", "after"]
type ReadoutChoice = str | Callable[..., Any]
BEFORE, LAST = "_before", "_last"
STATISTICS = ("mean", "mode")
PREDICTION = "prediction"
_KEEP_A_CODE = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "select_n"}


def sources(name: str, available: Collection[str]) -> tuple[str, ...]:
    """The outputs that an input is made from. A column has none."""
    if name in available:
        return (name,)
    stem = name.removesuffix(LAST)
    return (stem, stem + BEFORE) if name.endswith(LAST) and stem + BEFORE in available else ()


def read(names: Iterable[str], outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the inputs that come from these outputs, which are (sequences, trials, …)."""

    def value(after: Any, before: Any = None) -> Any:
        if before is None:
            return after
        return after.__array_namespace__().concat([before[:, :1], after[:, :-1]], axis=1)

    found = {name: sources(name, outputs) for name in names}
    return {name: value(*(outputs[part] for part in parts)) for name, parts in found.items() if parts}


def fed_arguments(function: Callable[..., Any], observer: Observer) -> tuple[str, ...]:
    """The arguments to fill by name. One keeps its default only if no output or column has its name."""
    columns, bound = set(map(fold, observer.columns)), getattr(function, "keywords", {})
    return tuple(
        name
        for name, argument in inspect.signature(function).parameters.items()
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        and name not in bound
        and (argument.default is argument.empty or sources(name, observer.outputs) or fold(name) in columns)
    )


class Readout(NamedTuple):
    inputs: tuple[str, ...]
    compute: Callable[..., Any] | None = None  # of one trial
    arguments: tuple[str, ...] = ()  # of `compute`, one for each input

    @classmethod
    def of(cls, choice: ReadoutChoice, moment: str, observer: Observer) -> Readout:
        """`moment` is the suffix of the belief that the response expresses. After the outcome it has none."""
        if callable(choice):
            arguments = fed_arguments(choice, observer)
            inputs = tuple(_at_moment(name, moment, observer) for name in arguments)
            for argument, name in zip(arguments, inputs, strict=True):
                if name != argument and argument + BEFORE in arguments:
                    raise _too_late(f"{argument!r} as well as {argument + BEFORE!r}")
            return cls(inputs, choice, arguments)
        if choice == PREDICTION and not moment:
            raise InputError(
                'readout="prediction" is made before the trial\'s outcome, but timing="after" follows it. '
                'Use readout="mean" for the belief after the outcome, or timing="before".'
            )
        if choice not in STATISTICS:
            return cls((_at_moment(choice, moment, observer),))
        site = main_site(observer)
        name = f"{site.name}_{choice}{moment}"
        if PREVIOUS in observer.plan.demands.data and site.batch_shape and moment:
            return cls((name, PREVIOUS), _row, ("table", PREVIOUS))
        return cls((name,))

    def on_one_trial(self, inputs: Arrays) -> Array:
        values = [inputs[name] for name in self.inputs]
        if self.compute is None:
            return values[0]
        return jnp.asarray(self.compute(**dict(zip(self.arguments, values, strict=True))), float)

    def __call__(self, inputs: Arrays) -> Array:
        return jax.vmap(jax.vmap(self.on_one_trial))({name: inputs[name] for name in self.inputs})

    def checked_shape(self, pilot: Pilot) -> tuple[int, ...]:
        """The shape of one trial's value."""
        require_labels_as_codes(self.on_one_trial, pilot)
        return jax.eval_shape(lambda values: self(values), dict(pilot.inputs)).shape[2:]


def _at_moment(name: str, moment: str, observer: Observer) -> str:
    """The input that `name` stands for. A readout may depend on nothing that follows the response."""
    program = observer.plan.program
    predicts_choice = name == PREDICTION and set(observer.chosen) & set(
        program.arguments_of(program.observed)
    )
    if predicts_choice or fold(name) in map(fold, (RESPONSE, *observer.chosen)):
        raise InputError(f"The readout can't use {name!r}, which depends on the response that it explains.")
    if not moment or name == PREDICTION or name.endswith(BEFORE):
        return name
    if name + BEFORE in observer.outputs:
        return name + moment
    through = [(site.name, program.observed_through(site)) for site in program.observed]
    outcomes = [site if site in names else names[0] for site, names in through if names]
    if name in observer.outputs or fold(name) in map(fold, outcomes):
        raise _too_late(repr(name))
    return name


def _too_late(names: str) -> InputError:
    return InputError(
        f"The response comes before its trial's outcome, so its readout can't use {names}, which needs that "
        'outcome. If the response follows the outcome, use Estimate(timing="after") or Custom.'
    )


def _row(table: Array, previous: Array) -> Array:
    return table[previous.astype(int)]


def require_labels_as_codes(function: Callable[[Arrays], Any], pilot: Pilot) -> None:
    """A function of one trial's inputs sees labels as 0, 1, …, which it may compare or use as an index."""
    if not pilot.input_labels:
        return
    graph, _ = Graph.of(jax.make_jaxpr(function)({name: v[0, 0] for name, v in pilot.inputs.items()}))
    for name, slot in zip(sorted(pilot.inputs), graph.inputs, strict=True):
        if (labels := pilot.input_labels.get(name)) is None:
            continue
        codes, uses = {slot}, set()
        for step in graph.steps:
            if not codes.isdisjoint(step.inputs):
                if step.name not in _KEEP_A_CODE:
                    uses.add(step.name)
                elif graph.types[step.outputs[0]].dtype.kind == "f":
                    codes.update(step.outputs)
                else:
                    uses.add("index")
        if not codes.isdisjoint(graph.outputs):
            uses.add("result")
        # JAX finds a number unequal to any text without tracing it, which leaves the input unused.
        if not uses or (len(labels) > 2 and uses - {"eq", "ne", "index"}):
            raise InputError(
                f"{name} holds the labels {listed(labels)}, which reach the response model as 0, 1 and so "
                f"on, in that order. They are neither amounts nor text there. Write `{name} == 0` to test "
                f"for {labels[0]!r}, or `values[{name}.astype(int)]` to look a value up."
            )


def require_readout(choice: object) -> None:
    if not (isinstance(choice, str) or callable(choice)):
        raise InputError(
            f'`readout` must be "mean", "mode", an output, or a function of outputs, not {choice!r}.'
        )


def main_site(observer: Observer) -> Site:
    sites = observer.plan.program.latents
    named = [site for site in sites if len(sites) == 1 or site.name == "mean"]
    if not named:
        raise InputError(
            f"The observer learns about {listed(site.name for site in sites)}. Say which one is reported, "
            f'as in readout="{sites[0].name}_mean".'
        )
    return named[0]


def is_probability(readout: Readout, observer: Observer) -> bool:
    program = observer.plan.program
    if readout.compute not in (None, _row):
        return False
    if readout.inputs[0] == PREDICTION:
        return program.observed[0].kind in (dist.BernoulliProbs, dist.BernoulliLogits)
    stem = readout.inputs[0].removesuffix(BEFORE).removesuffix(LAST)
    sites = [site for site in program.latents if site.kind in (dist.Beta, dist.Dirichlet)]
    return any(stem == f"{site.name}_{statistic}" for site in sites for statistic in STATISTICS)
