"""A rule's and an observer's parameters: fixed, swept, or aligned with the data by dimension."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from numpyro.distributions import Distribution

from surprise_ppl.errors import InputError, listed
from surprise_ppl.model.program import Offer
from surprise_ppl.rules import Rule


class fixed(NamedTuple):
    """Holds a vector as one value of a parameter. A bare list or 1-D array would be swept."""

    value: Any


@dataclass(frozen=True)
class Varying:
    """Values along named dimensions. Any later axes are the shape of one value."""

    values: Any
    dims: tuple[str, ...] = ()
    labels: tuple[Any, ...] = ()  # for each dimension its coordinate, or None
    swept: bool = False
    original: Any = None  # a single value, as it was given

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[len(self.dims) :]

    def rows(self, sizes: Mapping[str, int]) -> tuple[Any, np.ndarray]:
        """The values on one leading axis, and the row that each lane takes. Lanes run over `sizes`."""
        own = self.values.shape[: len(self.dims)]
        rows = np.arange(np.prod(own, dtype=int)).reshape(own)
        rows = rows.transpose([self.dims.index(dim) for dim in sizes if dim in self.dims])
        rows = rows.reshape([size if dim in self.dims else 1 for dim, size in sizes.items()])
        return self.values.reshape(-1, *self.shape), np.broadcast_to(rows, tuple(sizes.values())).ravel()


@dataclass(frozen=True)
class Parameters:
    rule: Mapping[str, Varying]
    observer: Mapping[str, Varying]
    static: Mapping[str, Any]  # not numbers, so passed to the model as they are

    @classmethod
    def of(cls, rule: Rule, params: Mapping[str, Any]) -> Parameters:
        if not isinstance(params, Mapping):
            raise InputError(f"`params` must map the model's arguments to values, not be {params!r}.")
        static = {name: value for name, value in params.items() if _is_static(value)}
        of_rule = {name: _varying(name, value) for name, value in rule.parameters.items()}
        for name, varying in of_rule.items():
            if varying.shape:
                raise InputError(f"{rule.requirement(name)}, or a flat list of such numbers to sweep.")
        of_observer = {name: _varying(name, value) for name, value in params.items() if name not in static}
        return cls(of_rule, of_observer, static)

    def offers(self) -> dict[str, Offer]:
        return {
            name: Offer(varying.shape, varying.values.dtype == bool, varying.original, "parameter")
            for name, varying in self.observer.items()
        }

    def selected(self, dataset: xr.Dataset) -> Parameters:
        """Data that were picked as in `trials.sel(subject=7)` take that subject's values alone."""
        picked = {str(dim): label.values[None] for dim, label in dataset.coords.items() if not label.ndim}

        def select(name: str, varying: Varying) -> Varying:
            for dim in () if varying.swept else picked.keys() & varying.dims:
                axis = varying.dims.index(dim)
                values = _reordered(name, varying, axis, picked[dim]).values.squeeze(axis)
                dims, labels = (each[:axis] + each[axis + 1 :] for each in (varying.dims, varying.labels))
                varying = Varying(values, dims, labels)
            return varying

        rule, observer = ({n: select(n, v) for n, v in group.items()} for group in (self.rule, self.observer))
        return Parameters(rule, observer, self.static)

    def aligned(self, coordinates: Mapping[str, Any], taken: Collection[str]) -> Parameters:
        """In the order of the data's `coordinates`, with a prefix on each sweep whose name is `taken`."""
        sweeps = [name for group in (self.rule, self.observer) for name, v in group.items() if v.swept]
        known = dict(coordinates)

        def align(owner: str, name: str, varying: Varying) -> Varying:
            if varying.swept:
                clashes = sweeps.count(name) > 1 or name in taken or name in coordinates
                return replace(varying, dims=(f"{owner}_{name}",)) if clashes else varying
            for axis, dim in enumerate(varying.dims):
                own = varying.labels[axis]
                wanted = known.setdefault(dim, varying.values.shape[axis] if own is None else own)
                varying = _reordered(name, varying, axis, wanted)
            return varying

        return Parameters(
            {name: align("rule", name, varying) for name, varying in self.rule.items()},
            {name: align("observer", name, varying) for name, varying in self.observer.items()},
            self.static,
        )

    def dimensions(self) -> dict[str, tuple[int, Any]]:
        """The size and the coordinate of each dimension, the rule's first."""
        found: dict[str, tuple[int, Any]] = {}
        for varying in (*self.rule.values(), *self.observer.values()):
            for dim, size, labels in zip(varying.dims, varying.values.shape, varying.labels, strict=False):
                if found.setdefault(dim, (size, labels))[0] != size:
                    raise InputError(f"Two parameters give dimension {dim!r} different lengths.")
        return found


def _is_static(value: Any) -> bool:
    numeric = (fixed, Distribution, list, tuple, range, int, float)
    return isinstance(value, bool | str) or not (isinstance(value, numeric) or hasattr(value, "shape"))


def _varying(name: str, value: Any) -> Varying:
    if isinstance(value, Distribution):
        raise InputError(
            f"{name} is a distribution, which only sp.fit, sp.simulate and sp.recover take. "
            "Give a number, or a list of numbers to sweep."
        )
    if isinstance(value, pd.Series) and all(value.index.names):
        value = value.to_xarray()
    if isinstance(value, xr.DataArray):
        if "trial" in value.dims:
            raise InputError(f"{name} varies by trial. Only the observer's arguments can, through the data.")
        labels = tuple(value[dim].values if dim in value.coords else None for dim in value.dims)
        return Varying(_numbers(name, value.values), tuple(map(str, value.dims)), labels)
    held = isinstance(value, fixed)
    given = value.value if held else value
    values = _numbers(name, given)
    if values.ndim == 1 and not held:
        if not len(values):
            raise InputError(f"{name} is an empty list, so there is nothing to sweep.")
        return Varying(values, (name,), (_as_typed(values),), swept=True)
    return Varying(values, original=None if isinstance(values, jax.core.Tracer) else given)


def _numbers(name: str, value: Any) -> Any:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        values = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} has rows of unequal length.") from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold only numbers, not {value!r}.")
    return values


def _as_typed(values: Any) -> Any:
    """A float32 0.1 becomes the coordinate 0.1, so that `.sel` finds it."""
    narrow = isinstance(values, np.ndarray) and values.dtype == np.float32
    return values.astype(str).astype(float) if narrow else values


def _reordered(name: str, varying: Varying, axis: int, wanted: Any) -> Varying:
    """`wanted` is the dimension's coordinate, or its length if it has none."""
    dim, own, size = varying.dims[axis], varying.labels[axis], varying.values.shape[axis]
    if own is None or isinstance(wanted, int):
        if size != (length := wanted if isinstance(wanted, int) else len(wanted)):
            raise InputError(f"{name} has {size} values along {dim!r}, where the data have {length}.")
        return varying
    if own is wanted:
        return varying
    if not pd.Index(own).is_unique:
        raise InputError(f"{name} has more than one value for some {dim}.")
    positions = pd.Index(own).get_indexer(wanted)
    if (positions < 0).any():
        lacking = listed(np.asarray(wanted)[positions < 0].tolist())
        raise InputError(f"{name} has no value for {dim} {lacking}. It has {listed(own.tolist())}.")
    labels = (*varying.labels[:axis], wanted, *varying.labels[axis + 1 :])
    return replace(varying, values=varying.values.take(positions, axis), labels=labels)
