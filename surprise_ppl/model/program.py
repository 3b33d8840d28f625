"""A NumPyro function, traced for one trial.

`trace_program` traces it with given argument types, and sorts its sites into the prior and the likelihood.
`read_model` finds those types: which arguments are real, which are indices or flags, and which set shapes.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from surprise_ppl.errors import InputError, listed
from surprise_ppl.learner import Learner, learner_arguments
from surprise_ppl.model.graph import Form, Graph, Lookup, Slot, find_forms, find_lookups, latent_marker
from surprise_ppl.model.sites import Site, record_sites
from surprise_ppl.model.states import LAST

type Kind = Literal["real", "integer", "boolean"]
# An argument is a parameter, a variable with no trial dimension, or a column that is steady or changing.
type Source = Literal["parameter", "sequence", "steady", "changing"]
_COLUMNS = ("steady", "changing")
_SELECTING = {"gather": slice(1, None), "dynamic_slice": slice(1, None), "select_n": slice(1)}
_MIXING = ("dot_general", "reduce_sum", "cumsum", "rev")
DTYPES: dict[Kind, type] = {"real": float, "integer": int, "boolean": bool}


class Argument(NamedTuple):
    """An argument whose value is an input of the compiled program."""

    name: str
    shape: tuple[int, ...]
    kind: Kind


class Program:
    """Programs that compute the same thing are equal, so compiled code is found again by content.

    A redefined function therefore compiles nothing, and a changed global is never served stale.

    The belief is about the `latents`, which are fixed or are `states`. The prior is the product of the
    `initial` sites' and the `conditions`' densities, normalised. A trial's likelihood is the product of the
    `observed` sites' densities, with the `locals` integrated out. The first observed site is predicted.
    """

    def __init__(self, graph: Graph, arguments: Iterable[Argument], sites: Iterable[Site]) -> None:
        self.graph = graph
        self.arguments = {argument.name: argument for argument in arguments}
        self.slots = dict(zip(self.arguments, graph.inputs, strict=False))
        self.sites = tuple(sites)
        self.unobserved = tuple(site for site in self.sites if not site.observed)
        self.latents, self.initial = self._with_role("fixed", "state"), self._with_role("fixed", "last")
        self.states, self.locals = self._with_role("state"), self._with_role("local")
        self.summarised = self.latents + self.locals  # These have outputs.
        self.is_static = self.initial == self.unobserved == self.latents
        self.conditions = tuple(site for site in self.sites if site.in_prior)
        of_trial = [site for site in self.sites if site.observed and not site.in_prior]
        self.observed = tuple(sorted(of_trial, key=self._lacks_own_data))
        self.has_densities = any(site.density for site in self.sites)
        self._key = (graph.key, tuple(self.arguments.values()), self.sites)
        self._hash = hash(self._key)

    def _with_role(self, *roles: str) -> tuple[Site, ...]:
        return tuple(site for site in self.unobserved if site.role in roles)

    def _lacks_own_data(self, site: Site) -> bool:
        return set(self.arguments_behind([site.value])).isdisjoint(site.fed_by)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    @cached_property
    def forms(self) -> dict[Slot, Form]:
        return find_forms(self.graph)

    @cached_property
    def lookups(self) -> list[Lookup]:
        """The indices that the arguments alone decide. A learner's graph has its state as an input too."""
        others = set(self.graph.inputs[len(self.arguments) :])
        found = find_lookups(self.graph, self.arguments_behind)
        return [lookup for lookup in found if others.isdisjoint(self.graph.needed_for([lookup.slot])[1])]

    def arguments_behind(self, slots: Iterable[Slot]) -> list[str]:
        """The arguments on which these values depend, other than through a latent."""
        _, needed = self.graph.needed_for(slots, given=[site.name for site in self.unobserved])
        return [name for name, slot in self.slots.items() if slot in needed]

    def last_of(self, site: Site) -> Site:
        """The site that holds a latent's value before the step. A fixed latent is its own."""
        name = site.name + LAST * (site.role == "state")
        return next(one for one in self.initial if one.name == name)

    def parents(self, site: Site) -> set[str]:
        """The unobserved sites that this site's distribution, mask or observed value reads."""
        slots = (site.weight, *site.inputs, *[site.value] * site.observed)
        names = [one.name for one in self.unobserved]
        steps, _ = self.graph.needed_for(slots, given=names)
        return {step.params["name"] for step in steps if step.primitive is latent_marker} & set(names)

    @cached_property
    def step_sites(self) -> tuple[Site, ...]:
        """What is drawn before every trial, in order: the states, and the locals that their steps read."""
        needed = {site.name for site in self.states}
        for site in reversed(self.unobserved):
            needed |= self.parents(site) if site.name in needed else set()
        return tuple(site for site in self._with_role("state", "local") if site.name in needed)

    @cached_property
    def trial_locals(self) -> tuple[Site, ...]:
        """The locals that no step reads."""
        return tuple(site for site in self.locals if site not in self.step_sites)

    @cached_property
    def entanglement(self) -> str | None:
        """Why the likelihood is no function of the latents alone, if it reads what a step read."""
        allowed = {site.name for site in self.latents + self.trial_locals}
        for site in self.trial_locals + self.observed:
            if read := sorted(self.parents(site) - allowed):
                return f"site {site.name!r} reads {read[0]!r}, which also feeds a step. Make that an sp.state"
        return None

    @cached_property
    def site_of_blocks(self) -> str | None:
        """A plate of independent latents, among which an argument chooses."""
        graph, forms = self.graph, self.forms
        for step in graph.steps:
            choosers = step.inputs[_SELECTING.get(step.name, slice(0))]
            form = next((forms[slot] for slot in step.inputs if slot in forms), None)
            if not form or any(slot in forms for slot in choosers) or not self.arguments_behind(choosers):
                continue
            for site in self.latents:
                narrowed = math.prod(graph.shape(step.outputs[0])) < math.prod(site.shape)
                if (
                    site.name in form.sites
                    and narrowed
                    and math.prod(site.batch_shape) > 1
                    and self._is_apart(site)
                ):
                    return site.name
        return None

    def _is_apart(self, site: Site) -> bool:
        """Whether its elements read no other latent, and no step sums over a vector of them."""
        last = self.last_of(site)
        steps, _ = self.graph.needed_for((slot for _, slot in site.parameters), given=[last.name])
        mixes = len(site.shape) == 1 and any(
            step.name in _MIXING and step.outputs[0] in self.forms for step in steps
        )
        return not (mixes or self.parents(last) or self.parents(site) - {last.name})

    def arguments_of(self, sites: Iterable[Site]) -> list[str]:
        """The arguments that shape these sites' distributions."""
        return self.arguments_behind(slot for site in sites for slot in (site.weight, *site.inputs))

    @cached_property
    def observation_arguments(self) -> list[str]:
        return list(dict.fromkeys(name for site in self.observed for name in self.observed_through(site)))

    def observed_through(self, site: Site) -> list[str]:
        """The arguments that make a site's observation. A factor's is the first column that it uses."""
        return list(site.fed_by)

    @cached_property
    def classes(self) -> int | None:
        """How many labels the observation can take, if it takes labels."""
        site = self.observed[0]
        if site.kind in (dist.BernoulliProbs, dist.BernoulliLogits):
            return 2
        if site.kind in (dist.CategoricalProbs, dist.CategoricalLogits):
            return math.prod(self.graph.shape(site.parameters[0][1])[-1:])
        return None

    def check_labels(self, name: str, labels: list[Any]) -> None:
        """Labels are numbered in order. Those numbers must be classes, indices or a flag, never amounts."""
        holds = f"{name} holds the labels {listed(labels)}"
        if name in self.observation_arguments:
            site = self.observed[0]
            if self.classes is None:
                raise InputError(f"{holds}, but site {site.name!r} ({site.label}) needs numbers.")
            if self.classes != len(labels):
                cure = "Drop or merge labels with `where` or `recode`"
                if self.classes > len(labels):
                    cure = "List them all in `categories`"
                raise InputError(f"{holds}, but site {site.name!r} has {self.classes} classes. {cure}.")
        elif self.arguments[name].kind == "integer":
            sizes = [max(lookup.limits) + 1 for lookup in self.lookups if lookup.arguments == (name,)]
            if sizes and len(labels) < min(sizes):
                raise InputError(
                    f"{holds}, but it chooses among {min(sizes)} entries. List them all in `categories`."
                )
        else:
            # JAX finds a number unequal to any text without tracing it, which leaves the argument unused.
            uses = self.graph.operations_on(self.slots[name])
            if not (uses or self.sites):
                raise InputError(
                    f"{holds}, which arrive as 0, 1 and so on. Write `{name} == 0` for {labels[0]!r}."
                )
            only_compared = uses and uses <= {"eq", "ne", "index"}
            if (len(labels) != 2 and not only_compared) or _are_amounts(labels):
                raise InputError(
                    f"{holds}, but {'the model uses it' if self.sites else 'it is used'} as a number. Labels "
                    f"arrive as 0, 1 and so on. Write `jnp.array({labels})[{name}]` if it is the labels "
                    "themselves that you mean, or else leave out `categories`."
                    if _are_amounts(labels)
                    else f"{holds}, but {'the model uses it' if self.sites else 'it is used'} as a number."
                )

    @cached_property
    def prior_arguments(self) -> list[str]:
        values = self.arguments_behind(site.value for site in self.conditions)
        return list(dict.fromkeys([*self.arguments_of(self.initial + self.conditions), *values]))


def _are_amounts(labels: list[Any]) -> bool:
    try:
        return [float(label) for label in labels] != [0, 1]
    except TypeError, ValueError:
        return False


def trace_program(
    model: Callable[..., Any],
    arguments: Iterable[Argument],
    static: Mapping[str, Any],
    densities: bool,
    sources: Mapping[str, Source],
    of_data: Collection[str] = (),
) -> tuple[Program, list[Any]]:
    """The program, and the arrays that the model closes over. `static` values are passed as they are.

    `of_data` names sites that are known to read data, perhaps through the static values.
    """
    arguments = list(arguments)
    sites: list[Site] = []

    def run(*values: jax.Array) -> list[jax.Array]:
        kept: list[jax.Array] = []

        def keep(value: jax.Array) -> int:
            kept.append(value)
            return len(kept) - 1

        traced = {argument.name: value for argument, value in zip(arguments, values, strict=True)}
        sites.extend(record_sites(functools.partial(model, **{**static, **traced}), keep, densities))
        return kept

    types = [jax.ShapeDtypeStruct(shape, jnp.result_type(DTYPES[kind])) for _, shape, kind in arguments]
    graph, constants = Graph.of(jax.make_jaxpr(run)(*types))
    unsorted = Program(graph, arguments, (_in_slots(site, graph.outputs) for site in sites))
    for site in unsorted.sites:  # Only constants may broadcast, since the data's dimensions have a meaning.
        behind = site.misfit and unsorted.arguments_behind([site.value, *site.inputs])
        if behind and any(sources[name] != "parameter" for name in behind):
            raise InputError(site.misfit)
    program = Program(graph, arguments, _with_roles(unsorted, sources, of_data))
    if any(site.role != "fixed" for site in sites):
        _require_order_in_time(program, unsorted.sites)
    return program, constants


def _require_order_in_time(program: Program, sites: Iterable[Site]) -> None:
    """The prior holds before any trial, so it can't read what is drawn on one."""
    lasts = {site.name for site in program.initial if site.role == "last"}
    unpaired = lasts ^ {site.name + LAST for site in program.states}
    for site in sites:
        if site.role != "fixed" and (
            site.observed or site.scaled or {site.name, site.name + LAST} & unpaired
        ):
            raise InputError(
                f"Site {site.name.removesuffix(LAST)!r} is a state or a local, which can't be conditioned, "
                "scaled or reparameterised. Take it out of that handler."
            )
    drawn = {site.name for site in program.states + program.locals}
    for site in program.initial + program.conditions:
        if read := sorted(program.parents(site) & drawn):
            cure = {"fixed": "Make it an sp.local or an sp.state", "last": "Read that in its step instead"}
            raise InputError(
                f"The prior holds before any trial, but {site.described} is part of it and reads "
                f"{read[0]!r}, which changes on each. {'Give it data' if site.observed else cure[site.role]}."
            )


def _with_roles(program: Program, sources: Mapping[str, Source], of_data: Collection[str]) -> Iterator[Site]:
    """The sites, with each observed one assigned to the trial or to the prior.

    A site belongs to the trial if a column gives its value or its mask, or if its distribution reads an
    observation or a column that changes. Any other would say the same thing on every trial, so it counts
    once, in the prior. If it involves no latent either, as a conditioned hyperparameter does, it is left out.
    """

    def columns_behind(*slots: Slot) -> list[str]:
        return [name for name in program.arguments_behind(slots) if sources[name] in _COLUMNS]

    own = {
        site.name: columns[:1] if site.is_factor else program.arguments_behind([site.value])
        for site in program.sites
        if site.observed and (columns := columns_behind(site.evidence))
    }
    observations = [name for names in own.values() for name in names if sources[name] in _COLUMNS]
    for site in program.sites:
        read = columns_behind(*site.inputs)
        shared = [name for name in read if name in observations]
        if not site.observed or site.name in own:
            yield replace(site, fed_by=tuple(own.get(site.name, ())))
        elif site.name in of_data or columns_behind(site.weight):
            yield replace(site, fed_by=tuple(shared[:1]))
        elif shared or any(sources[name] == "changing" for name in read):
            fed_by = (shared or observations)[:1] or program.arguments_behind([site.value])
            yield replace(site, fed_by=tuple(fed_by))
        elif any(slot in program.forms for slot in (site.value, site.weight, *site.inputs)):
            yield replace(site, in_prior=True)


def _in_slots(site: Site, slots: list[Slot]) -> Site:
    """The site, with the numbers of the traced function's outputs replaced by the graph's slots."""
    return replace(
        site,
        value=slots[site.value],
        weight=slots[site.weight],
        inputs=tuple(slots[number] for number in site.inputs),
        parameters=tuple((name, slots[number]) for name, number in site.parameters),
        density=site.density and site.density.renumbered(slots),
        validities=tuple(validity._replace(holds=slots[validity.holds]) for validity in site.validities),
    )


type Model = Callable[..., Any]
type Modes = dict[str, Kind | Literal["static"]]

_FIRST_LOOK = 8  # trials
_FEW_ARGUMENTS = 6  # with more, only pairs of them are tried as integers and booleans


class Offer(NamedTuple):
    """The shape, type and source of the values that the caller has for one argument."""

    shape: tuple[int, ...]
    boolean: bool = False
    value: Any = None  # It is set if one known value serves all trials and sequences.
    source: Source = "changing"


def source_of(values: Any, trial_axis: int | None) -> Source:
    """A column is steady if it has several trials, and one value in each sequence apart from NaN."""
    if trial_axis is None:
        return "sequence"
    if isinstance(values, jax.core.Tracer) or values.shape[trial_axis] < 2:
        return "changing"
    whole = np.moveaxis(np.asarray(values), trial_axis, 0)
    for part in (whole[:_FIRST_LOOK], whole):  # Most columns change at once.
        if ((low := np.fmin.reduce(part)) < np.fmax.reduce(part)).any():
            return "changing"
    return "changing" if np.isnan(low).all() else "steady"


def model_name(model: Model | Learner) -> str:
    inner = _unwrapped(model)
    return getattr(getattr(inner, "func", inner), "__name__", type(inner).__name__)


def parameters_of(model: Model | Learner, keywords: Iterable[str] = ()) -> dict[str, inspect.Parameter]:
    """The model's named arguments, in order, and then the `keywords` if it takes **kwargs."""
    if isinstance(model, Learner):
        return learner_arguments(model)
    if isinstance(model, type) and issubclass(model, Learner):
        raise InputError(f"Give the learner with its parameters, as in {model.__name__}(...).")
    if not callable(model):
        raise InputError(f"The model must be a NumPyro function or an sp.Learner, not {model!r}.")
    parameters = inspect.signature(_unwrapped(model)).parameters
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        named |= {
            name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            for name in keywords
            if name not in named
        }
    return named


def _unwrapped(model: Any) -> Any:
    while isinstance(model, Messenger) and model.fn is not None:
        model = model.fn
    return model


def read_model(
    model: Model, offers: Mapping[str, Offer], static: Mapping[str, Any], densities: bool = False
) -> tuple[Program, list[Any]]:
    """Trace the model with as many real-valued inputs as it accepts, so that new values compile nothing."""

    def attempt(modes: Modes) -> tuple[Program, list[Any]]:
        traced = [
            Argument(name, offers[name].shape, mode) for name, mode in modes.items() if mode != "static"
        ]
        held = {name: offers[name].value for name, mode in modes.items() if mode == "static"}
        sources = {name: offer.source for name, offer in offers.items()}
        return trace_program(model, traced, {**static, **held}, densities, sources)

    signature = tuple((name, *offer[:2], offer.value is None) for name, offer in offers.items()), densities
    remembered = _remembered_modes(model if isinstance(model, Hashable) else object(), signature)
    program, constants = with_argument_types(attempt, offers, remembered, f"The model {model_name(model)}")
    return _canonical(program), constants


def with_argument_types[Extra](
    trace: Callable[[Modes], tuple[Program, Extra]],
    offers: Mapping[str, Offer],
    remembered: Modes,
    subject: str,
) -> tuple[Program, Extra]:
    """Trace with real arguments, and with integers, flags or known values only where that fails."""

    def attempt(modes: Modes) -> tuple[Program, Extra]:
        _refuse_negated_integers((result := trace(modes))[0])
        return result

    plain: Modes = {name: "boolean" if offer.boolean else "real" for name, offer in offers.items()}
    errors = []
    for modes in itertools.chain([remembered or plain], _stricter_modes(plain, offers)):
        try:
            result = attempt(modes)
        except InputError:
            raise
        except Exception as error:  # It is the user's code, and may raise anything.
            errors.append(error)
            continue
        if errors:
            modes, result = _relaxed(modes, plain, attempt, result)
        remembered.update(modes)
        return result
    raise _explained(subject, offers, errors)


@functools.lru_cache(maxsize=256)
def _remembered_modes(model: Hashable, signature: Hashable) -> Modes:
    return {}


@functools.lru_cache(maxsize=256)
def _canonical(program: Program) -> Program:
    """The first of all equal programs, which already holds its analyses."""
    return program


def _stricter_modes(plain: Modes, offers: Mapping[str, Offer]) -> Iterator[Modes]:
    held: Modes = {name: "static" for name, offer in offers.items() if offer.value is not None}
    yield from _with_whole_numbers(plain, held)
    # A traced index can't look into an array that is held as NumPy's.
    if (numbers := {name: mode for name, mode in held.items() if not offers[name].shape}) != held:
        yield from _with_whole_numbers(plain, numbers)


def _with_whole_numbers(plain: Modes, held: Modes) -> Iterator[Modes]:
    others = [name for name in plain if name not in held]
    kinds: tuple[Kind, ...] = ("integer", "boolean")
    for size in range(3 + (len(others) <= _FEW_ARGUMENTS)):
        for names, chosen in itertools.product(
            itertools.combinations(others, size), itertools.product(kinds, repeat=size)
        ):
            yield {**plain, **held, **dict(zip(names, chosen, strict=True))}
    yield {**plain, **held, **dict.fromkeys(others, "integer")}


def _refuse_negated_integers(program: Program) -> None:
    """~1 is −2, which is as true as ~0. An argument that is negated so must be a boolean."""
    for step in program.graph.steps:
        if step.name == "not" and program.graph.types[step.inputs[0]].dtype != bool:
            behind = program.arguments_behind(step.inputs)
            if any(program.arguments[name].kind == "integer" for name in behind):
                raise TypeError("`~` is applied to an integer")


def _relaxed[Result](
    modes: Modes, plain: Modes, attempt: Callable[[Modes], Result], result: Result
) -> tuple[Modes, Result]:
    """Make each argument real, or else an integer, if the model can still be traced that way."""
    for name in plain:
        for looser in (plain[name], "integer"):
            if modes[name] == looser:
                break
            try:
                result = attempt({**modes, name: looser})
            except Exception:
                continue
            modes = {**modes, name: looser}
            break
    return modes, result


def _explained(subject: str, offers: Mapping[str, Offer], errors: list[Exception]) -> InputError:
    # An attempt that merely lacked an integer or a known value hides the model's real complaint.
    stricter = errors[1:]
    error = next((e for e in stricter if "integer" not in str(e) and "bool" not in str(e)), stricter[-1])
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerArrayConversionError):
        cause = (
            "it needs the value of a trial's data, a parameter or a latent site while it is traced. "
            "Use jax.numpy (jnp.where) in place of NumPy, math and `if`; an argument that sets a shape "
            "can't be swept"
        )
    else:
        cause = f"{type(error).__name__}: {str(error).partition('\n')[0].rstrip('.')}"
    shapes = ", ".join(f"{name} of shape {offer.shape}" for name, offer in offers.items())
    failure = InputError(f"{subject} fails on one trial{f' ({shapes})' if shapes else ''}: {cause}.")
    failure.__cause__ = error
    return failure
