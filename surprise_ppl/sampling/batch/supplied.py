"""Reading the draws that a user brings, and checking that they are of this posterior."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from surprise_ppl.errors import InputError, listed
from surprise_ppl.sampling.montecarlo.density import Density
from surprise_ppl.sampling.montecarlo.estimates import standard_error
from surprise_ppl.sampling.montecarlo.gaussians import Gaussian
from surprise_ppl.sampling.montecarlo.nuts import FEWEST_DRAWS, Draws
from surprise_ppl.sampling.montecarlo.space import Space

_SAMPLE_DIMS = ("chain", "draw", "sample")
SUSPECT_Z = 5.0
_GROSS_MISFIT = 0.2
FOREIGN = (
    "The `posterior` draws are not of this model given `data` (and `given`, if any): {finding}. "
    "Pass the draws fitted to exactly these data, or leave `posterior` out."
)


class Supplied(NamedTuple):
    role: str
    values: dict[str, np.ndarray]  # with one axis of draws, chain after chain
    shape: tuple[int, int]  # (chains, draws)
    stats: dict[str, np.ndarray]

    @classmethod
    def of(cls, role: str, given: Any, space: Space) -> Supplied:
        given, stats = _group(role, given)
        if not isinstance(given, Mapping):
            raise InputError(
                f"`{role}` must be a dict of draws by site, or an ArviZ DataTree, not {type(given).__name__}."
            )
        # A posterior's discrete sites are summed out, so they need no draws.
        needed = [name for name in space.latents if role == "prior" or name not in space.named("discrete")]
        if lacking := [name for name in needed if name not in given]:
            raise InputError(
                f"`{role}` has no draws of the latent {listed(lacking)}. It has {listed(given)}."
            )
        arrays = {name: _by_chain(role, name, given[name], space) for name in needed}
        shapes = {name: (array.shape[0], array.shape[1]) for name, array in arrays.items()}
        if len(set(shapes.values())) > 1:
            raise InputError(f"The sites of `{role}` have unequal numbers of (chains, draws): {shapes}.")
        values = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
        return cls(role, values, next(iter(shapes.values()), (1, 1)), stats)

    def on(self, space: Space) -> Draws:
        count = self.shape[0] * self.shape[1]
        discrete = {name: table[np.zeros(count, int)] for name, table in space.configurations.items()}
        points = space.points({**self.values, **discrete})
        if np.isnan(points).any():
            row, column = np.argwhere(np.isnan(points))[0]
            raise InputError(
                f"Draw {row} of `{self.role}` is outside the support of site '{space.owners[column]}'."
            )
        return Draws(points.reshape(*self.shape, -1), self.stats)


def _group(role: str, given: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """A tree without a prior group is an earlier fit, whose posterior is the belief."""
    if not isinstance(given, xr.DataTree):
        return given, {}
    if not given.children:
        return given.to_dataset(), {}
    name = role if role in given.children else "posterior"
    if name not in given.children:
        raise InputError(f"`{role}` has no group {role!r}. It has {listed(given.children)}.")
    stats = given.children.get("sample_stats") if name == "posterior" else None
    if stats is None or "diverging" not in stats:
        return given[name].to_dataset(), {}
    return given[name].to_dataset(), {"diverging": np.asarray(stats["diverging"])}


def _by_chain(role: str, name: str, given: Any, space: Space) -> np.ndarray:
    shape, kind = space.latents[name].shape, space.latents[name].kind
    if isinstance(given, xr.DataArray):
        given = given.transpose(*_SAMPLE_DIMS, ..., missing_dims="ignore")
    try:
        array = np.asarray(given, float)
    except TypeError, ValueError:
        raise InputError(f"The draws of {name!r} in `{role}` must be an array of numbers.") from None
    leading = array.ndim - len(shape)
    if leading not in (1, 2) or array.shape[leading:] != shape:
        raise InputError(
            f"Site {name!r} has shape {shape}, so its draws in `{role}` must have that shape after (draws,) "
            f"or (chains, draws), not {array.shape}."
        )
    array = array[None] if leading == 1 else array
    if array.shape[1] < FEWEST_DRAWS:
        raise InputError(
            f"`{role}` has {array.shape[1]} draws of {name!r} in a chain. Give {FEWEST_DRAWS} or more."
        )
    if not np.isfinite(array).all():
        chain, draw = np.argwhere(~np.isfinite(array))[0][:2]
        raise InputError(f"Draw {draw} of chain {chain} of {name!r} in `{role}` is not a finite number.")
    return array.astype(int) if kind == "discrete" else array


def misfit_doubts(density: Density, draws: Draws, space: Space, rng: np.random.Generator) -> list[str]:
    """Stein's identities, E[∇log p] = 0 and E[z·∇log p] = −1, hold only for draws of p."""
    if not np.isfinite(logs := density.log(draws.rows)).all():
        raise InputError(
            FOREIGN.format(finding=f"draw {np.isfinite(logs).argmin()} makes the data impossible")
        )
    fit = Gaussian.fitted(draws.rows)
    if not np.isfinite(density.log(fit.draw(len(logs), rng))).all():
        return []  # the identities fail where a density ends at a cliff
    scores = density.gradients(draws.rows) @ fit.factor
    spreads = 1 + fit.whitened(draws.rows) * scores
    tests = np.hstack([scores, spreads, spreads.mean(axis=1, keepdims=True)]).reshape(
        *draws.points.shape[:2], -1
    )
    misfits = np.abs(tests.mean(axis=(0, 1)))
    with np.errstate(all="ignore"):
        z = np.nan_to_num(misfits / standard_error(tests))
    worst = z.argmax()
    if z[worst] < SUSPECT_Z:
        return []
    feature = "location" if worst < space.size else "spread"
    site = f" at site '{space.owners[worst % space.size]}'" if worst < 2 * space.size else ""
    finding = f"their {feature}{site} is off by {z[worst]:.0f} standard errors"
    if misfits[worst] > _GROSS_MISFIT:
        raise InputError(FOREIGN.format(finding=finding))
    return [f"The `posterior` draws may not be of this model and data: {finding}."]
