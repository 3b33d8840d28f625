"""`compare` ranks fits by how well they predict people's responses, in leave-one-out cross-validation."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.errors import InputError, listed
from surprise_ppl.fitting.fit import OBSERVATION, require_fit
from surprise_ppl.responses.base import RESPONSE
from surprise_ppl.sampling.nuts import voiced

MODEL = "model"
_GREATEST_PARETO_K = 0.7
_FLAT_TAIL = 1e-4  # Log weights that vary by fewer nats than this have no tail to smooth.
_CHUNK = 2000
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
    """Reduce a fit to its leave-one-out scores, which are all that ranking needs and take little memory."""
    pointwise, by = _pointwise(fit, "log_likelihood"), fit.attrs["by"]
    dims = [
        str(name) for name in pointwise.coords if name not in (*pointwise.dims, "is_mass", "is_spike", by)
    ]
    ARGUMENT.one_of(dims, leave_out=leave_out)
    units = pointwise if leave_out == "trial" else _summed(pointwise, [by, leave_out])
    values = units.values.reshape(-1, units.sizes[OBSERVATION])
    parts = [_loo(values[:, start : start + _CHUNK].T) for start in range(0, values.shape[1], _CHUNK)]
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
        withheld = _pointwise(fit, "held_out")
        held = _summed(withheld, [by, *(dim for dim in dims if dim != "trial")])
        joint = held[0, 0].copy(data=logsumexp(held.values, axis=(0, 1)) - np.log(draws))
        groups["held_out"] = joint.to_dataset(name="density")
        groups["withheld"] = xr.Dataset(coords=withheld[0, 0].coords)
    tree = xr.DataTree.from_dict({name: group.drop_vars(["chain", "draw"]) for name, group in groups.items()})
    tree.attrs = {**fit.attrs, "leave_out": leave_out}
    return tree


def _pointwise(fit: xr.DataTree, group: str) -> xr.DataArray:
    """Return the log-likelihood. An invalid value becomes −inf, since that draw failed to predict."""
    values = fit[group].to_dataset()[RESPONSE]
    return values if np.isfinite(values).all() else values.where(np.isfinite(values), -np.inf)


def _loo(log_likelihood: np.ndarray) -> np.ndarray:
    """Return each observation's elpd, Pareto k and p_loo, given (observations, draws)."""
    from arviz_stats.base import array_stats

    values, draws = np.sort(log_likelihood).astype(float), log_likelihood.shape[1]
    found = np.full((3, len(values)), np.nan)
    with np.errstate(all="ignore"):
        # Where no parameter matters, the weights have no tail to smooth, and ArviZ refuses them.
        tail = values[:, int(min(draws / 5, 3 * draws**0.5)) - 2] - values[:, 0]
        if (smoothed := np.isfinite(tail) & (tail >= _FLAT_TAIL)).any():
            found[:, smoothed] = array_stats.loo(values[smoothed, None])
        # The rest take the raw weights, 1/likelihood, so one draw that rules a response out gives −inf.
        raw = ~np.isfinite(found[0])
        found[0, raw] = np.log(draws) - logsumexp(-values[raw], axis=1)
        found[1, raw] = np.where(tail[raw] < _FLAT_TAIL, 0, np.inf)
        found[2, raw] = logsumexp(values[raw], axis=1) - np.log(draws) - found[0, raw]
    return found


def _summed(pointwise: xr.DataArray, keys: list[str]) -> xr.DataArray:
    """Sum over each group of responses, and label the sum as the group's first response."""
    group = pointwise[0, 0].to_dataframe().groupby(keys, sort=False).ngroup().to_numpy()
    order = np.argsort(group, kind="stable")
    starts = np.flatnonzero(np.diff(group[order], prepend=-1))
    sums = np.add.reduceat(pointwise.values[..., order], starts, axis=-1, dtype=float)
    return pointwise.isel({OBSERVATION: order[starts]}).copy(data=sums)


@np.errstate(invalid="ignore")
def ranked(scored: Mapping[str, xr.DataTree]) -> tuple[xr.Dataset, list[str]]:
    """Rank fits by their `scores`. Also return the warnings that the caller should give."""
    first = next(iter(scored.values()))
    by, leave_out = first.attrs["by"], first.attrs["leave_out"]
    _require_comparable(scored)
    units = _stacked(scored, "left_out")
    units = units.isel({MODEL: np.argsort(-units["elpd"].sum(OBSERVATION).values, kind="stable")})
    elpd, subjects = units["elpd"], _by_subject(units["elpd"], by)
    impossible = elpd == -np.inf
    if impossible.any(OBSERVATION).all():
        first_found = "; ".join(f"{name!r} {_ruled_out(impossible.loc[name], by)}" for name in scored)
        raise InputError(
            f"Every fit rules some response out, so none has a finite elpd: {first_found}. Use a response "
            "model that allows them all."
        )
    winner = subjects.idxmax(MODEL)
    figures = {
        "elpd": elpd.sum(OBSERVATION),
        "se": _error_of_sum(elpd, OBSERVATION),
        "p_loo": units["p_loo"].sum(OBSERVATION),
        "difference": _minus_best(elpd).sum(OBSERVATION),
        "difference_se": _error_of_sum(_minus_best(elpd), OBSERVATION),
        "difference_se_subjects": _error_of_sum(_minus_best(subjects), by),
        "pareto_k": units["pareto_k"].max(OBSERVATION),
        "unreliable": units["unreliable"].sum(OBSERVATION),
        "subjects_won": (winner == units[MODEL]).sum(by),
        "subject_elpd": subjects,
    }
    if "held_out" in first.children:
        held = _by_subject(_stacked(scored, "held_out")["density"].sel({MODEL: units[MODEL]}), by)
        figures["held_out"] = held.sum(by)
        figures["held_out_difference"] = _minus_best(held).sum(by, skipna=False)
        figures["held_out_se"] = _error_of_sum(_minus_best(held), by)
    described = {name: value.assign_attrs(formula=_FORMULAS[name]) for name, value in figures.items()}
    attrs = {"by": by, "leave_out": leave_out, "compared": elpd.sizes[OBSERVATION], "units": "nats"}
    doubts = [
        f"For {name!r}, {count} of the {attrs['compared']:,} Pareto k are too great, so its elpd may be "
        "too high. Take more draws, or fit with a `holdout`."
        for name, count in figures["unreliable"].to_series().items()
        if count and not impossible.loc[name].any()
    ]
    doubts += [
        f"The elpd of {name!r} is -inf, so it is ranked last: some draws rule out "
        f"{_ruled_out(impossible.loc[name], by)}. Use a response model that allows every response."
        for name in scored
        if impossible.loc[name].any()
    ]
    return xr.Dataset({**described, "winner": winner.astype(str)}, attrs=attrs), doubts


def _ruled_out(flags: xr.DataArray, by: str) -> str:
    subjects = pd.unique(flags[by].values[flags.values]).tolist()
    return f"{int(flags.sum()):,} of the responses of {by} {listed(subjects)}"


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
        for group in ("fitted", "withheld")[: 1 + bool(held[0])]:
            _require_same_kinds(pair, first[group].to_dataset(), other[group].to_dataset())
        shared = np.intersect1d(first["fitted"][OBSERVATION], other["fitted"][OBSERVATION])
        if first.attrs["leave_out"] != "trial" and len(shared) < max(
            f["fitted"].sizes[OBSERVATION] for f in (first, other)
        ):
            raise InputError(
                f'{pair} score different trials. Use leave_out="trial", which takes those they share.'
            )


def _require_same_kinds(pair: str, first: xr.Dataset, other: xr.Dataset) -> None:
    """A density changes with the responses' unit and a probability does not, so the two can't be compared."""
    first, other = xr.align(first, other)
    for flag, cause in (
        (
            "is_spike",
            "one gives {count} responses a density that is far narrower than they are precise, or leaves "
            "them unscored, so its likelihood is arbitrary. For a point mass, mix a dist.Delta in with "
            "dist.MixtureGeneral, and give the other fit the same, or `repeat`.",
        ),
        (
            "is_mass",
            "one gives {count} responses a probability where the other gives a density. Give both the same "
            "`bounds` and point masses, and fit `repeat` in both or in neither.",
        ),
    ):
        flags = [np.asarray(fit.coords.get(flag, False)) for fit in (first, other)]
        if count := np.sum(flags[0] != flags[1]):
            raise InputError(f"{pair} can't be compared: {cause.format(count=count)}")


def _stacked(scored: Mapping[str, xr.DataTree], group: str) -> xr.Dataset:
    """Stack the fits along `model`, on the responses they share. Subjects are labelled as in the first."""
    first = next(iter(scored.values()))
    datasets = [fit[group].to_dataset().reset_coords(drop=True) for fit in scored.values()]
    stacked = xr.concat(datasets, MODEL, join="inner").assign_coords({MODEL: list(scored)})
    labels = first[group][first.attrs["by"]].sel({OBSERVATION: stacked[OBSERVATION]})
    return stacked.assign_coords({labels.name: labels.variable})


def _by_subject(values: xr.DataArray, by: str) -> xr.DataArray:
    subject, labels = pd.factorize(values[by].values)
    sums = [np.bincount(subject, row) for row in values.values]
    return xr.DataArray(sums, {MODEL: values[MODEL].values, by: labels.tolist()}, (MODEL, by))


def _minus_best(values: xr.DataArray) -> xr.DataArray:
    return values - values.isel({MODEL: 0}, drop=True)


def _error_of_sum(values: xr.DataArray, dim: str) -> xr.DataArray:
    count = values.sizes[dim]
    return count * values.std(dim, skipna=False) / np.sqrt(count - 1 or np.nan)
