"""Running a model with its latent sites set, and each site's log density."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.distributions import Distribution, Exponential

from surprise_ppl.engines.model.sites import Site, is_intervened_on, stand_in, unwrap
from surprise_ppl.numerics.circle import is_circular

type Message = dict[str, Any]
type BoundModel = Callable[[], Any]  # a model with all its arguments given
type Values = Mapping[str, Any]  # of latent sites, as the model declares them


def run(model: BoundModel, choose: Callable[[Message], Any]) -> dict[str, Message]:
    """The model's sample sites. `choose` gives each latent one its value, or None to draw it."""
    latents = set()

    def value_of(message: Message) -> Any:
        if message["type"] != "sample" or message["value"] is not None:
            return None
        if is_intervened_on(message):
            return stand_in(message)
        latents.add(message["name"])
        return choose(message)

    trace = handlers.trace(handlers.substitute(model, substitute_fn=value_of)).get_trace()
    return {
        name: site
        for name, site in trace.items()
        if site["type"] == "sample" and (site["is_observed"] or name in latents)
    }


def sites_at(model: BoundModel, values: Values, wanted: Iterable[Site]) -> dict[str, Message]:
    sites = run(model, lambda message: values[message["name"]])
    return {site.name: sites[site.name] for site in wanted}


def elements(site: Message) -> tuple[Distribution, Any]:
    """The distribution of one independent element of the site, and each element's scale or mask."""
    return unwrap(site["fn"], site["scale"])


def where_counted(counted: Any, fn: Distribution, value: Array) -> Array:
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
    if site["is_observed"] and not (is_circular(fn.support) or type(fn) is Exponential):
        terms = jnp.where(fn.support(value), terms, -jnp.inf)  # a bound may depend on the latents
    return jnp.sum(jnp.where(weight != 0, weight * terms, 0))
