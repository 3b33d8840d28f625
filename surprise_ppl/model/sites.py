"""Running a NumPyro function with its latent sites set, and recording its sample sites."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints

from surprise_ppl.errors import InputError
from surprise_ppl.model.distributions import (
    Density,
    Keep,
    Outcomes,
    Validity,
    elementwise,
    event_dim,
    from_coordinate,
    parameter_constraints,
    step_constraints,
    validity,
    value_validities,
    with_density,
)
from surprise_ppl.model.graph import Slot, latent_marker
from surprise_ppl.model.states import LAST, Role, require_same_space, role_of
from surprise_ppl.numerics.circle import is_circular

type Message = dict[str, Any]  # NumPyro's record of a site
type BoundModel = Callable[[], Any]  # a model with all its arguments given
type Values = Mapping[str, Any]  # the latent sites' values, by name


@dataclass(frozen=True)
class Site:
    """A sample site. Its parameters and weight are broadcast over its whole batch."""

    name: str
    kind: type
    observed: bool  # it has a value, from a trial's data or from a constant
    batch_shape: tuple[int, ...]
    event_shape: tuple[int, ...]
    plates: tuple[str | None, ...]  # one for each batch axis
    scaled: bool
    is_discrete: bool
    value: Slot
    weight: Slot  # scale × mask
    parameters: tuple[tuple[str, Slot], ...]
    validities: tuple[Validity, ...]
    joined: int  # how many of the last batch axes `to_event` made into one event
    density: Density | None
    outcomes: Outcomes | None  # of an observed site that is no factor
    inputs: tuple[Slot, ...]  # every traced value in its distribution, nested distributions included
    misfit: str | None = None  # why its value can't be a trial's observation, if it had to be broadcast
    in_prior: bool = False  # it is observed, but reads no trial's data
    fed_by: tuple[str, ...] = ()  # the arguments whose NaN leaves it out of a trial
    role: Role = "fixed"  # A state is two sites: its last value, and its present one.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch_shape + self.event_shape

    @property
    def is_factor(self) -> bool:
        """Whether it is a `numpyro.factor`, which adds to the log density and has no value."""
        return self.kind is dist.Unit

    @property
    def evidence(self) -> Slot:
        """The value through which the data enter an observed site."""
        return self["log_factor"] if self.is_factor else self.value

    @property
    def label(self) -> str:
        return self.kind.__name__.removesuffix("Probs").removesuffix("Logits")

    @property
    def described(self) -> str:
        """How an error names it."""
        if self.role == "last":
            return f"the initial distribution of site {self.name.removesuffix(LAST)!r} ({self.label})"
        return f"{'the step of ' * (self.role == 'state')}site {self.name!r} ({self.label})"

    def __getitem__(self, parameter: str) -> Slot:
        return dict(self.parameters)[parameter]


def run(model: BoundModel, choose: Callable[[Message], Any]) -> dict[str, Message]:
    """The model's sample sites. `choose` gives each latent one its value, or None to draw it."""
    latents = set()

    def value_of(message: Message) -> Any:
        if message["type"] != "sample" or message["value"] is not None:
            return None
        if "_intervener_id" in message:  # `handlers.do` leaves this copy of a site, which nothing reads.
            return jnp.zeros(shape_of(message))
        latents.add(message["name"])
        return choose(message)

    trace = handlers.trace(handlers.substitute(model, substitute_fn=value_of)).get_trace()
    return {
        name: site
        for name, site in trace.items()
        if site["type"] == "sample" and (site["is_observed"] or name in latents)
    }


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Hide the model from any NumPyro model that is calling us, and turn off NumPyro's own checks."""
    with handlers.block(), numpyro.validation_enabled(False):
        yield


def shape_of(message: Message) -> tuple[int, ...]:
    return message["fn"].shape(message["kwargs"].get("sample_shape") or ())


def arbitrary_value(message: Message) -> Array:
    """A value in the site's support. It is uneven, so that a sum of probabilities is not 1 by chance."""
    support, shape = elementwise(message["fn"].support), shape_of(message)
    uneven = 0.3 + 0.2 * np.sin(np.arange(np.prod(shape)) ** 2 + 1.0).reshape(shape)
    if isinstance(support, type(constraints.simplex)):
        return jnp.asarray(uneven / uneven.sum(axis=-1, keepdims=True))
    if isinstance(support, type(constraints.unit_interval)):
        return jnp.asarray(uneven)
    if isinstance(support, type(constraints.real)):
        return jnp.zeros(shape)
    if isinstance(support, type(constraints.positive)):
        return jnp.ones(shape)
    dtype = int if support.is_discrete else float
    return jnp.asarray(support.feasible_like(jnp.zeros(shape, dtype)), dtype)


def record_sites(model: BoundModel, keep: Keep, densities: bool) -> list[Site]:
    """The model's sites. `keep` is given each array that they refer to, and returns its number."""
    latents: dict[str, Density] = {}
    spaces: dict[str, Message] = {}  # For each latent, the site that sets its support.

    def placeholder(message: Message) -> Array:
        name = message["name"]
        space = spaces[name] = message
        if role_of(message) == "state" and name + LAST in spaces:
            space = spaces[name] = spaces[name + LAST]
            require_same_space(name, space["fn"], message["fn"])
        if not densities:
            return latent_marker.bind(arbitrary_value(space), name=name)
        value, latents[name] = from_coordinate(
            name, message["fn"], elements(space)[0], shape_of(message), keep
        )
        return value

    with isolated():
        return [
            _record(
                message,
                spaces.get(name, message),
                keep,
                latents.get(name, Density(()) if densities else None),
            )
            for name, message in run(model, placeholder).items()
        ]


def _traced_inside(fn: dist.Distribution) -> Iterator[Array]:
    for leaf in jax.tree.leaves(vars(fn), is_leaf=lambda part: isinstance(part, dist.Distribution)):
        if isinstance(leaf, dist.Distribution):
            yield from _traced_inside(leaf)
        elif isinstance(leaf, jax.core.Tracer):
            yield leaf


def _record(message: Message, space: Message, keep: Keep, density: Density | None) -> Site:
    name, value, whole = message["name"], jnp.asarray(message["value"]), message["fn"]
    misfit = None
    if message["is_observed"] and value.shape != whole.shape():
        misfit = (
            f"Site {name!r} has shape {whole.shape()}, but one trial's observation has shape {value.shape}. "
            "Several sequences need a Dataset with named dimensions. Several observations in one trial "
            "need a plate of that size, and their dimension after `trial`."
        )
        try:
            value = jnp.broadcast_to(value, np.broadcast_shapes(value.shape, whole.shape()))
        except ValueError:
            raise InputError(misfit) from None
    fn, weight = elements(message)
    inputs = tuple(map(keep, _traced_inside(fn)))
    batch_shape = value.shape[: value.ndim - fn.event_dim]
    joined = whole.event_dim - fn.event_dim
    plates: list[str | None] = [None] * len(batch_shape)
    for frame in message["cond_indep_stack"]:
        plates[frame.dim - joined] = frame.name

    if "scale_tril" not in vars(fn) and (
        unset := [part for part in fn.arg_constraints if vars(fn).get(part, 0) is None]
    ):
        raise InputError(f"The {unset[0]} of site {name!r} is None. Give the argument behind it a value.")
    parameters, validities = [], []
    role = role_of(message)
    for part, constraint in (step_constraints if role == "state" else parameter_constraints)(fn).items():
        given = jnp.asarray(getattr(fn, part), float)
        event_shape = given.shape[given.ndim - event_dim(constraint) :]
        parameters.append((part, keep(jnp.broadcast_to(given, batch_shape + event_shape))))
        validities.append(validity(part, constraint, given, batch_shape, keep))
    has_outcomes = message["is_observed"] and type(fn) is not dist.Unit
    if has_outcomes:
        validities += value_validities(fn, value.astype(float), batch_shape, keep)
    return Site(
        name=name,
        kind=type(fn),
        observed=message["is_observed"],
        batch_shape=batch_shape,
        event_shape=fn.event_shape,
        plates=tuple(plates),
        scaled=message["scale"] is not None,
        is_discrete=elements(space)[0].support.is_discrete if role == "state" else fn.support.is_discrete,
        value=keep(value),
        weight=keep(jnp.broadcast_to(jnp.asarray(weight, float), batch_shape)),
        parameters=tuple(parameters),
        validities=tuple(validities),
        joined=joined,
        density=density and with_density(density, fn, value, batch_shape, keep),
        outcomes=Outcomes.of(fn) if has_outcomes else None,
        inputs=inputs,
        misfit=misfit,
        role=role,
    )


def elements(site: Message) -> tuple[dist.Distribution, Any]:
    """The distribution inside plates, `to_event` and masks, and the weight of each of its elements."""
    fn, weight = site["fn"], 1.0 if site["scale"] is None else site["scale"]
    while type(fn) in (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            weight = jnp.where(fn._mask, weight, 0.0)
        elif isinstance(fn, dist.Independent):
            weight = jnp.reshape(weight, jnp.shape(weight) + (1,) * fn.reinterpreted_batch_ndims)
        fn = fn.base_dist
    return fn, weight


def sites_at(model: BoundModel, values: Values, wanted: Iterable[Site]) -> dict[str, Message]:
    sites = run(model, lambda message: values[message["name"]])
    return {site.name: sites[site.name] for site in wanted}


def where_counted(counted: Any, fn: dist.Distribution, value: Array) -> Array:
    """The value, with something harmless in place of each element that does not count."""
    spread = jnp.reshape(counted, jnp.shape(counted) + (1,) * fn.event_dim)
    return jnp.where(spread, value, fn.support.feasible_like(value))


def log_density(site: Message, power: Any = 1.0) -> Array:
    """The site's log density, each element's times its `power`. It is −∞ outside the support."""
    fn, weight = elements(site)
    weight = weight * power
    value = jnp.asarray(site["value"])
    if not value.size:  # a factor
        return jnp.sum(jnp.where(weight != 0, weight * fn.log_prob(value), 0))
    if not isinstance(weight, float):
        value = where_counted(weight != 0, fn, value)
    terms = fn.log_prob(value.astype(int) if fn.has_enumerate_support else value)
    if site["is_observed"] and not (is_circular(fn.support) or type(fn) is dist.Exponential):
        terms = jnp.where(fn.support(value), terms, -jnp.inf)  # a bound may depend on the latents
    return jnp.sum(jnp.where(weight != 0, weight * terms, 0))
