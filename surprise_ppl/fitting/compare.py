"""`compare`: which of several fits predicts people's responses best."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.errors import InputError
from surprise_ppl.fitting.fitted import require_fit
from surprise_ppl.fitting.tree import OBSERVATION
from surprise_ppl.responses.base import RESPONSE
from surprise_ppl.sampling.montecarlo.doubts import voiced

MODEL = "model"
_GREATEST_PARETO_K = 0.7
_LEVEL = 1e-4  # nats
_AT_ONCE = 2000  # responses
_FORMULAS = {
    "elpd": "expected log predictive density of what is left out, by Pareto-smoothed importance sampling",
    "se": "standard error of elpd, over what is left out",
    "p_loo": "the effective number of parameters",
    "difference": "elpd less the best model's",
    "difference_se": "standard error of the difference, over what is left out",
    "difference_se_subjects": "standard error of the difference, over subjects",
    "pareto_k": "the greatest Pareto k",
    "unreliable": "how many Pareto k are too great to trust",
    "subjects_won": "how many subjects this model predicts best",
    "held_out": "log predictive density of the held-out responses, each sequence's jointly",
    "held_out_difference": "held_out less that of the model with the best elpd",
    "held_out_se": "standard error of that difference, over subjects",
    "subject_elpd": "each subject's share of elpd",
}


def compare(fits: Mapping[str, xr.DataTree], *, leave_out: str = "trial") -> xr.Dataset:
    """Leave-one-out cross-validation by ArviZ's Pareto-smoothed importance sampling, best model first.

    Only responses that every model scores are used. If the fits had a `holdout`, that is scored too.

    Args:
        fits: Results of `fit` on the same responses, by name.
        leave_out: "trial", or a dimension such as "run" to leave out a subject's whole run at a time.

    Returns:
        Figures along `model`, and each subject's `subject_elpd` and `winner`.
    """
    if not isinstance(fits, Mapping) or isinstance(fits, xr.DataTree) or len(fits) < 2:
        raise InputError(
            'Give two or more fits by name, as in sp.compare({"SMiLe": first, "Delta": second}).'
        )
    for name, fit in fits.items():
        require_fit(fit, repr(name))
    result, doubts = ranked({str(name): scores(fit, leave_out) for name, fit in fits.items()})
    return result.assign_attrs(warnings=voiced(doubts))


def scores(fit: xr.DataTree, leave_out: str = "trial") -> xr.DataTree:
    """The little of a fit that ranking needs."""
    pointwise, by = fit["log_likelihood"].to_dataset()[RESPONSE], fit.attrs["by"]
    dims = [str(name) for name in pointwise.coords if name not in (*pointwise.dims, "is_mass", by)]
    ARGUMENT.one_of(dims, leave_out=leave_out)
    units = pointwise if leave_out == "trial" else _summed(pointwise, [by, leave_out])
    values = units.values.reshape(-1, units.sizes[OBSERVATION])
    parts = [_loo(values[:, start : start + _AT_ONCE].T) for start in range(0, values.shape[1], _AT_ONCE)]
    elpd, pareto_k, p_loo = (units[0, 0].copy(data=np.concatenate(part)) for part in zip(*parts, strict=True))
    draws = pointwise.sizes["chain"] * pointwise.sizes["draw"]
    unreliable = pareto_k > min(_GREATEST_PARETO_K, 1 - 1 / np.log10(draws))
    groups = {
        "left_out": xr.Dataset(
            {"elpd": elpd, "pareto_k": pareto_k, "p_loo": p_loo, "unreliable": unreliable}
        ),
        "fitted": xr.Dataset(coords=pointwise[0, 0].coords),
    }
    if "held_out" in fit.children:
        withheld = fit["held_out"].to_dataset()[RESPONSE]
        held = _summed(withheld, [by, *(dim for dim in dims if dim != "trial")])
        joint = held[0, 0].copy(data=logsumexp(held.values, axis=(0, 1)) - np.log(draws))
        groups["held_out"] = joint.to_dataset(name="density")
        groups["withheld"] = xr.Dataset(coords=withheld[0, 0].coords)
    tree = xr.DataTree.from_dict({name: group.drop_vars(["chain", "draw"]) for name, group in groups.items()})
    tree.attrs = {**fit.attrs, "leave_out": leave_out}
    return tree


def _loo(log_likelihood: np.ndarray) -> np.ndarray:
    """elpd, Pareto k and p_loo, from (observations, draws)."""
    from arviz_stats.base import array_stats

    values, draws = np.sort(log_likelihood).astype(float), log_likelihood.shape[1]
    # Where no parameter matters, the weights have no tail to smooth, and ArviZ refuses them.
    level = values[:, int(min(draws / 5, 3 * draws**0.5)) - 2] - values[:, 0] < _LEVEL
    found = np.zeros((3, len(values)))
    found[0, level] = np.log(draws) - logsumexp(-values[level], axis=1)
    found[2, level] = logsumexp(values[level], axis=1) - np.log(draws) - found[0, level]
    if not level.all():
        found[:, ~level] = array_stats.loo(values[~level, None])
    return found


def _summed(pointwise: xr.DataArray, keys: list[str]) -> xr.DataArray:
    """Each group's sum, under the labels of its first response."""
    group = pointwise[0, 0].to_dataframe().groupby(keys, sort=False).ngroup().to_numpy()
    order = np.argsort(group, kind="stable")
    starts = np.flatnonzero(np.diff(group[order], prepend=-1))
    sums = np.add.reduceat(pointwise.values[..., order], starts, axis=-1, dtype=float)
    return pointwise.isel({OBSERVATION: order[starts]}).copy(data=sums)


def ranked(scored: Mapping[str, xr.DataTree]) -> tuple[xr.Dataset, list[str]]:
    first = next(iter(scored.values()))
    by, leave_out = first.attrs["by"], first.attrs["leave_out"]
    _require_comparable(scored)
    units = _stacked(scored, "left_out")
    units = units.isel({MODEL: np.argsort(-units["elpd"].sum(OBSERVATION).values, kind="stable")})
    elpd, subjects = units["elpd"], _by_subject(units["elpd"], by)
    winner = subjects.idxmax(MODEL)
    figures = {
        "elpd": elpd.sum(OBSERVATION),
        "se": _error_of_sum(elpd, OBSERVATION),
        "p_loo": units["p_loo"].sum(OBSERVATION),
        "difference": _behind(elpd).sum(OBSERVATION),
        "difference_se": _error_of_sum(_behind(elpd), OBSERVATION),
        "difference_se_subjects": _error_of_sum(_behind(subjects), by),
        "pareto_k": units["pareto_k"].max(OBSERVATION),
        "unreliable": units["unreliable"].sum(OBSERVATION),
        "subjects_won": (winner == units[MODEL]).sum(by),
        "subject_elpd": subjects,
    }
    if "held_out" in first.children:
        held = _by_subject(_stacked(scored, "held_out")["density"].sel({MODEL: units[MODEL]}), by)
        figures["held_out"], figures["held_out_difference"] = held.sum(by), _behind(held).sum(by)
        figures["held_out_se"] = _error_of_sum(_behind(held), by)
    described = {name: value.assign_attrs(formula=_FORMULAS[name]) for name, value in figures.items()}
    attrs = {"by": by, "leave_out": leave_out, "compared": elpd.sizes[OBSERVATION], "units": "nats"}
    doubts = [
        f"For {name!r}, {count} of the {attrs['compared']:,} Pareto k are too great, so its elpd may be "
        "too high. Take more draws, or fit with a `holdout`."
        for name, count in figures["unreliable"].to_series().items()
        if count
    ]
    return xr.Dataset({**described, "winner": winner.astype(str)}, attrs=attrs), doubts


def _require_comparable(scored: Mapping[str, xr.DataTree]) -> None:
    (name, first), *others = scored.items()
    for other_name, other in others:
        pair = f"The fits {name!r} and {other_name!r}"
        # Two observers may code the same stimuli in different ways.
        digests = ["responses_digest", *["outcomes_digest"] * (first.attrs["model"] == other.attrs["model"])]
        if any(first.attrs[digest] != other.attrs[digest] for digest in digests):
            raise InputError(
                f"{pair} were made on different data, or on subjects or runs in another order, so their "
                "likelihoods can't be compared."
            )
        held: list[list[int]] = [
            fit["withheld"].to_dataset()[OBSERVATION].values.tolist() if "withheld" in fit else []
            for fit in (first, other)
        ]
        if held[0] != held[1]:
            raise InputError(f"{pair} hold out different responses. Give both the same `holdout`.")
        masses = xr.align(*(fit["fitted"].to_dataset()["is_mass"] for fit in (first, other)))
        if (masses[0].values != masses[1].values).any():
            raise InputError(
                f"{pair} can't be compared: one gives some responses a probability where the other gives a "
                "density. Give both the same `bounds`, and fit `repeat` in both or in neither."
            )
        if first.attrs["leave_out"] != "trial" and len(masses[0]) < max(
            f["fitted"].sizes[OBSERVATION] for f in (first, other)
        ):
            raise InputError(
                f'{pair} score different trials. Use leave_out="trial", which takes those they share.'
            )


def _stacked(scored: Mapping[str, xr.DataTree], group: str) -> xr.Dataset:
    """Subjects are labelled as in the first fit."""
    first = next(iter(scored.values()))
    datasets = [fit[group].to_dataset().reset_coords(drop=True) for fit in scored.values()]
    stacked = xr.concat(datasets, MODEL, join="inner").assign_coords({MODEL: list(scored)})
    labels = first[group][first.attrs["by"]].sel({OBSERVATION: stacked[OBSERVATION]})
    return stacked.assign_coords({labels.name: labels.variable})


def _by_subject(values: xr.DataArray, by: str) -> xr.DataArray:
    frame = pd.DataFrame(values.values.T).groupby(values[by].values, sort=False).sum()
    return xr.DataArray(
        frame.to_numpy().T, {MODEL: values[MODEL].values, by: frame.index.tolist()}, (MODEL, by)
    )


def _behind(values: xr.DataArray) -> xr.DataArray:
    return values - values.isel({MODEL: 0}, drop=True)


def _error_of_sum(values: xr.DataArray, dim: str) -> xr.DataArray:
    count = values.sizes[dim]
    return count * values.std(dim) / np.sqrt(count - 1) if count > 1 else values.sum(dim) * np.nan
