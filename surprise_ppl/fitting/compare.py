"""`compare` ranks fits by leave-one-out cross-validation, and `select_models` asks how common each is."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import digamma, expit, gammainc, gammaincinv, gammaln, logsumexp, softmax

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data.cells import spell
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting.fit import OBSERVATION, VARIABLE, observations, require_fit
from surprise_ppl.sampling.nuts import voiced

MODEL = "model"
_GREATEST_PARETO_K = 0.7
_FLAT_TAIL = 1e-4  # Log weights that vary by fewer nats than this have no tail to smooth.
_CHUNK = 2000
_NO_WEIGHT = 700  # nats below the greatest weight, at which a draw no longer counts
_MOST_STEPS, _CONVERGED = 100_000, 1e-10
_NODES, _TAIL = 160, 1e-14  # for the integral behind an exceedance probability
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
    "frequency": "the expected share of the population that uses the model",
    "frequency_sd": "the posterior sd of that share",
    "exceedance": "the probability that the model is the most frequent",
    "protected_exceedance": "(1 - omnibus_risk) exceedance + omnibus_risk / models",
    "omnibus_risk": "the probability that all the models are equally frequent",
    "subject_probability": "the probability that the subject uses the model",
}


def compare(fits: Mapping[str, xr.DataTree], *, leave_out: str = "trial") -> xr.Dataset:
    """Leave-one-out cross-validation by ArviZ's Pareto-smoothed importance sampling, best model first.

    Only responses that every model scores are used. If the fits had a `holdout`, that is scored too.
    Subjects and runs are matched by id. Draws from a Laplace approximation are weighted to the posterior.

    Args:
        fits: Results of `fit` on the same responses, by name.
        leave_out: "trial", or a dimension such as "run" to leave out a subject's whole run at a time.

    Returns:
        Figures along `model`, and each subject's `subject_elpd` and `winner`. Those of `select_models`, such
        as `frequency` and `protected_exceedance`, take `subject_elpd` as the log evidence.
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
    others = (*pointwise.dims, "is_mass", "is_spike", VARIABLE, by)
    dims = [str(name) for name in pointwise.coords if name not in others]
    ARGUMENT.one_of(dims, leave_out=leave_out)
    units = pointwise if leave_out == "trial" else _summed(pointwise, [by, leave_out])
    values = units.values.reshape(-1, units.sizes[OBSERVATION])
    chunks = (slice(start, start + _CHUNK) for start in range(0, values.shape[1], _CHUNK))
    parts = [_loo(values[:, chunk].T, _log_weights(fit, units[..., chunk]).T) for chunk in chunks]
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
        joint = held[0, 0].copy(
            data=logsumexp(held.values.reshape(draws, -1) + _log_weights(fit, held), axis=0)
        )
        groups["held_out"] = joint.to_dataset(name="density")
        groups["withheld"] = xr.Dataset(coords=withheld[0, 0].coords)
    tree = xr.DataTree.from_dict({name: group.drop_vars(["chain", "draw"]) for name, group in groups.items()})
    tree.attrs = {**fit.attrs, "leave_out": leave_out}
    return tree


def _pointwise(fit: xr.DataTree, group: str) -> xr.DataArray:
    """Return the log-likelihood. An invalid value becomes −inf, since that draw failed to predict."""
    values = observations(fit[group].to_dataset())
    return values if np.isfinite(values).all() else values.where(np.isfinite(values), -np.inf)


def _log_weights(fit: xr.DataTree, units: xr.DataArray) -> np.ndarray:
    """Return the normalised log weight of each draw, (draws, units). Those of NUTS are all the same."""
    draws = units.sizes["chain"] * units.sizes["draw"]
    if "laplace" not in fit.children:
        return np.full((draws, units.sizes[OBSERVATION]), -np.log(draws))
    by = fit.attrs["by"]
    weights = fit["laplace"].to_dataset()["log_weight"].sel({by: units[by].values}).values.reshape(draws, -1)
    weights = np.where(np.isfinite(weights).any(axis=0), weights, 0)
    return weights - logsumexp(weights, axis=0)


def _loo(log_likelihood: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """Return each observation's elpd, Pareto k and p_loo, given (observations, draws).

    The ratios are weight / likelihood, as in Magnusson et al. (2019).
    """
    from arviz_stats.base import array_stats

    draws = log_likelihood.shape[1]
    with np.errstate(all="ignore"):
        ratios = np.where(log_weights == -np.inf, -np.inf, log_weights - log_likelihood)
        # With raw ratios the estimate is a harmonic mean, so one draw that rules a response out gives −inf.
        elpd = -logsumexp(ratios, axis=1)
        # Where no parameter matters, the ratios have no tail to smooth, and ArviZ refuses them.
        greatest, last = ratios.max(axis=1), int(min(draws / 5, 3 * draws**0.5)) - 1
        tail = greatest - np.partition(ratios, -last, axis=1)[:, -last]
        pareto_k = np.where(tail < _FLAT_TAIL, 0, np.inf)
        if (rows := np.flatnonzero(np.isfinite(tail) & (tail >= _FLAT_TAIL))).size:
            bounded = np.maximum(ratios[rows] - greatest[rows, None], -_NO_WEIGHT)
            smoothed, shapes = array_stats.psislw(-bounded)
            found = logsumexp(smoothed + log_likelihood[rows], axis=1) - logsumexp(smoothed, axis=1)
            valid = np.isfinite(found) & np.isfinite(shapes) & (tail[rows] < _NO_WEIGHT)
            elpd[rows[valid]], pareto_k[rows[valid]] = found[valid], shapes[valid]
        return np.stack([elpd, pareto_k, logsumexp(log_weights + log_likelihood, axis=1) - elpd])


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
    scored = _aligned(scored)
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
        **{str(name): value for name, value in select_models(subjects, by=by).items()},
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
        f"too high. {'Sample it by NUTS' if scored[name].attrs['method'] == 'map' else 'Take more draws'}, "
        "or fit with a `holdout`."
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


def _aligned(scored: Mapping[str, xr.DataTree]) -> dict[str, xr.DataTree]:
    """Check that the fits are of the same data, and give each response the number it has in the first."""
    (name, first), *others = scored.items()
    aligned = {name: first}
    for other_name, other in others:
        # Two observers may code the same stimuli in different ways.
        digests = ["responses_digest", *["outcomes_digest"] * (first.attrs["model"] == other.attrs["model"])]
        by_id = [[fit.attrs.get(f"{digest}_by_id") for digest in digests] for fit in (first, other)]
        ours, theirs = (pd.unique(fit["fitted"][fit.attrs["by"]].values).tolist() for fit in (first, other))
        unshared = sorted(set(map(spell, ours)) ^ set(map(spell, theirs)))
        if by_id[0] == by_id[1] and all(by_id[0]):
            aligned[other_name] = _renumbered(other, first)
        elif all(first.attrs[d] == other.attrs[d] for d in digests) and (unshared or ours == theirs):
            aligned[other_name] = other  # The data are the same, under other labels.
        else:
            raise InputError(
                f"The fits {name!r} and {other_name!r} were made on different data, so their likelihoods "
                "can't be compared."
                + (f" Only one has {first.attrs['by']} {listed(unshared)}." if unshared else "")
            )
    return aligned


def _renumbered(fit: xr.DataTree, like: xr.DataTree) -> xr.DataTree:
    """A response that `like` does not score gets a negative number."""

    def labels(group: xr.Dataset) -> pd.MultiIndex:
        names = sorted(map(str, set(group.coords) - {OBSERVATION, "is_mass", "is_spike"}))
        return pd.MultiIndex.from_arrays([list(map(spell, group[name].values.tolist())) for name in names])

    known = [like[name].to_dataset() for name in ("fitted", "withheld") if name in like.children]
    numbers = pd.concat([pd.Series(group[OBSERVATION].values, labels(group)) for group in known])
    renumbered = fit.copy()
    for name, node in fit.children.items():
        group = node.to_dataset()
        new = numbers.reindex(labels(group), fill_value=-1).to_numpy()
        new = np.where(new < 0, -1 - group[OBSERVATION].values, new)
        renumbered[name] = group.assign_coords({OBSERVATION: new}).sortby(OBSERVATION)
    return renumbered


def _require_comparable(scored: Mapping[str, xr.DataTree]) -> None:
    (name, first), *others = scored.items()
    for other_name, other in others:
        pair = f"The fits {name!r} and {other_name!r}"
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


def select_models(log_evidence: xr.DataArray, *, dim: str = MODEL, by: str = "subject") -> xr.Dataset:
    """Random-effects model selection (Stephan et al. 2009; Rigoux et al. 2014).

    Each subject uses one model, drawn with frequencies whose prior is Dirichlet(1, …, 1).

    Args:
        log_evidence: In nats, along `dim` and `by`. Other dimensions, such as channels, are taken one at a
            time. A subject counts only where none of their values is NaN.

    Returns:
        `frequency`, `frequency_sd`, `exceedance`, `protected_exceedance`, `omnibus_risk` and
        `subject_probability`.
    """
    if not isinstance(log_evidence, xr.DataArray):
        raise InputError(f"`log_evidence` must be a DataArray, not a {type(log_evidence).__name__}.")
    for option, name in (("dim", dim), ("by", by)):
        if name not in log_evidence.dims:
            hint = suggest(name, log_evidence.dims)
            raise InputError(f"The log evidence has no dimension {name!r}. Name one with `{option}`. {hint}")
    labelled = log_evidence.transpose(..., by, dim).astype(float).drop_attrs(deep=False)
    known = labelled.notnull().all(dim).values[..., None]
    values, count = np.where(known, labelled.values, 0), labelled.sizes[dim]
    if count < 2 or not np.isfinite(best := values.max(axis=-1, keepdims=True)).all():
        raise InputError(f"Selection needs two or more models, and a finite best log evidence for each {by}.")
    values -= best

    # Variational Bayes alternates between each subject's model and the frequencies' Dirichlet, `alpha`.
    alpha = np.ones((*values.shape[:-2], count))
    moving = np.ones(alpha.shape[:-1], bool)
    for _ in range(_MOST_STEPS):
        shares = softmax(values[moving] + digamma(alpha[moving])[:, None], axis=-1)
        new, old = 1 + (shares * known[moving]).sum(axis=-2), alpha[moving]
        alpha[moving] = new
        moving[moving.copy()] = np.abs(new - old).max(axis=-1) > _CONVERGED
        if not moving.any():
            break
    total = alpha.sum(axis=-1, keepdims=True)
    log_frequency = digamma(alpha) - digamma(total)
    joint = values + log_frequency[..., None, :]
    divergence = (
        gammaln(total[..., 0]) - gammaln(count) + ((alpha - 1) * log_frequency - gammaln(alpha)).sum(-1)
    )
    gains = logsumexp(joint, axis=-1) - logsumexp(values, axis=-1, b=1 / count)
    # The free energy of differing frequencies, less the log evidence for equal ones, gives the risk.
    risk = expit(divergence - (gains * known[..., 0]).sum(axis=-1))
    exceedance = _exceedance(alpha)

    each = labelled.isel({by: 0}, drop=True)
    figures = {
        "frequency": each.copy(data=alpha / total),
        "frequency_sd": each.copy(data=np.sqrt(alpha * (total - alpha) / (total + 1)) / total),
        "exceedance": each.copy(data=exceedance),
        "protected_exceedance": each.copy(data=exceedance + risk[..., None] * (1 / count - exceedance)),
        "omnibus_risk": each.isel({dim: 0}, drop=True).copy(data=risk),
        "subject_probability": labelled.copy(data=np.where(known, softmax(joint, axis=-1), np.nan)),
    }
    described = {name: value.assign_attrs(formula=_FORMULAS[name]) for name, value in figures.items()}
    return xr.Dataset(described, attrs={"by": by}).transpose(dim, by, ...)


def _exceedance(alpha: np.ndarray) -> np.ndarray:
    """A Dirichlet is normalised Gammas, so P(k is greatest) = ∫ Gamma(x; α_k) Π_j≠k P(Gamma(α_j) < x) dx.

    In log x the integrand is smooth and vanishes at both ends, so the trapezoid rule converges at once.
    """
    found = np.ones_like(alpha)
    for k in range(alpha.shape[-1]):
        own = alpha[..., k]
        log_x = np.linspace(np.log(gammaincinv(own, _TAIL)), np.log(gammaincinv(own, 1 - _TAIL)), _NODES)
        integrand = softmax(own * log_x - np.exp(log_x), axis=0)
        for other in np.moveaxis(np.delete(alpha, k, axis=-1), -1, 0):
            integrand *= gammainc(other, np.exp(log_x))
        found[..., k] = integrand.sum(axis=0)
    return found
