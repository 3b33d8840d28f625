"""Single-trial EEG, MEG and pupil signals against an observer's outputs.

`regress` gives slopes and evidence, `cluster_test` tests them over subjects, and `pattern_averages` gives
Squires's tree.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import linalg, sparse, stats

from surprise_ppl.checks import ARGUMENT
from surprise_ppl.data import encode
from surprise_ppl.data.cells import meaning
from surprise_ppl.data.names import PADDING, TRIAL, as_list, find_column, fold
from surprise_ppl.errors import InputError, listed, suggest
from surprise_ppl.fitting.design_matrix import SUBJECT, WITHIN_A_SUBJECT
from surprise_ppl.responses.base import split_lag

OUTPUT, PATTERN, CHANNEL = "output", "pattern", "channel"
_CELLS_AT_ONCE = 2**20
_NEGLIGIBLE = 1e-10  # the share of a regressor's sum of squares that may be rounding error
_LONGEST_PATTERN = 8
_FORMULAS = {
    "slope": "least-squares change in the signal for one unit of the output",
    "slope_se": "standard error of the slope",
    "log_evidence": "log Bayes factor against the same regression without the output, under Zellner's "
    "g-prior with g = trials",
    "trials": "how many trials were used",
}

# The index of each of a subject's trials in their flattened sequences, and the signals, (trial, ...).
type _Recording = tuple[np.ndarray, xr.DataArray]


def regress(
    result: xr.Dataset,
    signals: Any,
    outputs: str | Sequence[str] | None = None,
    *,
    covariates: str | Sequence[str] = (),
    by: str | None = SUBJECT,
) -> xr.Dataset:
    """Regress the signals on each output in turn, for each subject and at each channel and time.

    Each regression is signal = intercept + slope · output + covariates + Gaussian noise, over all of a
    subject's runs. All use the trials that have every output and covariate, so that evidences compare.

    Args:
        result: Of `sp.observe`. Swept parameters stay as dimensions.
        signals: A DataArray with the result's dimensions and any others, in which NaN is missing. Or MNE
            epochs: one subject's, a list in the subjects' order, or a mapping from their ids.
        outputs: Outputs or columns of numbers. By default, every output that is one number on each trial.
        covariates: Outputs or columns to control for. Labels, and dimensions such as "run", get an
            intercept for each level.
        by: The dimension of subjects. None makes all the sequences one subject's.

    Returns:
        `slope`, `slope_se` and `log_evidence` along `output`, and the number of `trials`.
    """
    trials = _Trials(result, signals, by)
    if outputs is None:
        outputs = [
            str(name) for name, own in result.items() if own.dims[-1:] == (TRIAL,) and own.dtype.kind == "f"
        ]
    names, controls = list(dict.fromkeys(as_list(outputs))), as_list(covariates)
    if not names:
        raise InputError("There is nothing to regress on. Name some `outputs`.")
    arrays = xr.broadcast(*(trials.numbers(name) for name in names))
    stacked = xr.concat(arrays, pd.Index(names, name=OUTPUT, dtype=object))
    regressors, models = trials.flattened(stacked)
    nuisance = [trials.covariate(name) for name in controls]

    def estimate(subject: int, rows: np.ndarray) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        columns = [np.ones((len(rows), 1)), *(own[subject, rows] for own in nuisance)]
        return _Regression(regressors[subject, rows], np.hstack(columns))

    found = trials.each_subject(estimate, models)
    found["trials"] = found["trials"].isel(dict.fromkeys(models.dims, 0), drop=True)
    if not found["trials"].any():
        raise InputError(f"No trial has a signal and a value for each of {listed([*names, *controls])}.")
    for name, formula in _FORMULAS.items():
        found[name].attrs["formula"] = formula
    return found.assign_attrs(covariates=list(map(str, controls)), model_dims=list(map(str, models.dims)))


class _Regression:
    """Least squares on each column of x in turn, with z in every model, for many signals at once.

    With z partialled out, slope = Sxy / Sxx. For n trials and p columns in z, the log Bayes factor is
    ½ (n − p − 1) log(1 + n) − ½ (n − p) log(1 + n (1 − R²)), from Liang et al. (2008).
    """

    def __init__(self, x: np.ndarray, z: np.ndarray) -> None:
        self.usable = np.isfinite(x).all(axis=1) & np.isfinite(z).all(axis=1)
        x, z = x[self.usable], z[self.usable]
        self.floor = _NEGLIGIBLE**2 * (x**2).sum(axis=0)
        # Sums of squares keep their digits if the columns are orthogonal, which gaps then barely disturb.
        if len(z):
            z = np.hstack([z[:, :1], z[:, 1:] - z[0, 1:]])
            z = linalg.orth(z / np.maximum(np.linalg.norm(z, axis=0), np.finfo(float).tiny), _NEGLIGIBLE)
        self.x, self.z = x - z @ (z.T @ x), z
        self.products = (z[:, :, None] * np.hstack([z, self.x])[:, None]).reshape(len(z), self.width)

    @property
    def width(self) -> int:
        return self.z.shape[1] * (self.z.shape[1] + self.x.shape[1])

    @np.errstate(divide="ignore", invalid="ignore")
    def __call__(self, signals: np.ndarray) -> dict[str, np.ndarray]:
        """Return arrays of (model, signal), given (trial, signal)."""
        x, z, y = self.x, self.z, signals[self.usable].astype(float, copy=False)
        gaps = np.isnan(y)
        if (gaps == gaps[:, :1]).all():  # One design then serves every signal.
            gaps = gaps[:, :1]
        present = (~gaps).T.astype(float)
        if len(y):
            y -= np.fmax.reduce(y, axis=0)
        np.copyto(y, 0, where=gaps)

        count, products = present.sum(axis=1)[:, None], present @ self.products
        zz, zx = np.split(products.reshape(len(present), z.shape[1], -1), [z.shape[1]], axis=2)
        inverse = np.linalg.pinv(zz, _NEGLIGIBLE, hermitian=True)
        free = count - np.rint((inverse * zz).sum(axis=(1, 2)))[:, None]
        zy, xx, on_z = (y.T @ z)[..., None], present @ x**2, inverse @ zx
        sxx = xx - (zx * on_z).sum(axis=1)
        sxx = np.where((sxx > _NEGLIGIBLE * xx + self.floor) & (free > 1), sxx, np.nan)
        sxy = y.T @ x - (zy * on_z).sum(axis=1)
        syy = np.einsum("ts,ts->s", y, y)[:, None] - (zy * (inverse @ zy)).sum(axis=1)
        residual = np.maximum(syy - sxy**2 / sxx, 0)
        unexplained = np.where(syy > 0, residual / syy, 1 + residual)
        found = {
            "slope": sxy / sxx,
            "slope_se": np.sqrt(residual / (free - 1) / sxx),
            "log_evidence": 0.5 * ((free - 1) * np.log1p(count) - free * np.log1p(count * unexplained)),
            "trials": np.broadcast_to(count.astype(int), sxy.shape),
        }
        return {name: values.T for name, values in found.items()}


def pattern_averages(
    result: xr.Dataset,
    signals: Any,
    *,
    length: int = 5,
    column: str = "x",
    outcome: Any = None,
    by: str | None = SUBJECT,
) -> xr.Dataset:
    """Average the signals by the pattern of outcomes that ends on each trial (Squires et al. 1976).

    In a pattern such as "BAA" the last letter is the present trial. A is its outcome, and B is any other.
    A pattern never reaches back past a missing outcome or the start of a sequence.

    Args:
        result: Of `sp.observe`, or the trials themselves.
        signals: As for `regress`, or the name of an output or a column.
        length: The trials in the longest patterns. All shorter ones are included.
        column: The outcomes.
        outcome: If it is given, only the trials with this outcome are averaged.

    Returns:
        The `mean` and the number of `trials` along `pattern`, for each subject.
    """
    ARGUMENT.whole(1, _LONGEST_PATTERN, length=length)
    signals = _column(result, signals) if isinstance(signals, str) else signals
    trials, variable = _Trials(result, signals, by), _column(result, column)
    codes, labels = encode(variable)
    now = trials.masked(variable.copy(data=codes).astype(float))
    if (
        TRIAL not in now.dims
        or set(now.dims) - {by, *trials.dims}
        or len(np.unique(now)) > now.count() / 2 + 2
    ):
        raise InputError(
            f"Patterns need one of a few outcomes on each trial, and {column!r} does not hold that."
        )
    chosen = now.notnull()
    if outcome is not None:
        known = dict(enumerate(labels)) if labels else {code: code for code in np.unique(now).tolist()}
        chosen = now.isin([code for code, label in known.items() if meaning(label) == meaning(outcome)])
        if not chosen.any():
            raise InputError(f"{column!r} never holds {outcome!r}. {suggest(outcome, known.values())}")
    members = {"A": chosen}
    for lag in range(1, length):
        before = now.shift({TRIAL: lag})
        for pattern in [pattern for pattern in members if len(pattern) == lag]:
            members[f"A{pattern}"] = members[pattern] & (before == now)
            members[f"B{pattern}"] = members[pattern] & (before != now) & before.notnull()
    flags, patterns = trials.flattened(
        xr.concat(members.values(), pd.Index(members, name=PATTERN, dtype=object))
    )

    def estimate(subject: int, rows: np.ndarray) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        def average(values: np.ndarray) -> dict[str, np.ndarray]:
            own, gaps = flags[subject, rows].T.astype(float), np.isnan(values)
            count = own @ ~gaps
            return {
                "mean": own @ np.where(gaps, 0, values) / np.where(count, count, np.nan),
                "trials": count.astype(int),
            }

        return average

    return trials.each_subject(estimate, patterns).assign_attrs(
        signal=str(getattr(signals, "name", None) or "mean")
    )


def _column(result: xr.Dataset, name: str) -> xr.DataArray:
    if not isinstance(result, xr.Dataset) or TRIAL not in result.dims:
        raise InputError(f"Expected a Dataset of trials, as from sp.observe, not a {type(result).__name__}.")
    names = {str(own): str(own) for own in (*result.variables, *result.dims)}
    source, lag = split_lag(name) if isinstance(name, str) else (name, 0)
    if lag and fold(name) not in map(fold, names):
        column = _column(result, source)
        return column.shift({TRIAL: lag}).rename(name) if TRIAL in column.dims else column
    return result[find_column(name, "The result", names)].reset_coords(drop=True)


class _Trials:
    """Pairs each subject's trials with their signals, which are read one subject at a time."""

    def __init__(self, result: xr.Dataset, signals: Any, by: str | None) -> None:
        _column(result, TRIAL)
        self.result, self.signals, self.by = result, signals, by or ""
        # The data's columns show which dimensions hold sequences. The outputs have those of sweeps too.
        columns = [own for name, own in result.coords.items() if TRIAL in own.dims and name != TRIAL]
        timed = columns or [own for own in result.data_vars.values() if TRIAL in own.dims]
        leading = dict.fromkeys(dim for own in timed for dim in own.dims[: own.dims.index(TRIAL)])
        self.dims = [*(dim for dim in leading if dim != by), TRIAL]
        one_subject = by == SUBJECT and set(map(fold, self.dims)) <= {TRIAL, *WITHIN_A_SUBJECT}
        if by and by not in (*result.dims, *getattr(signals, "dims", ())) and not one_subject:
            raise InputError(
                f"There is no dimension {by!r}. Name the one that tells subjects apart as `by`, or give "
                f"by=None for one subject. {suggest(by, leading)}"
            )
        self.sizes = {dim: result.sizes.get(dim, 1) for dim in (self.by, *self.dims)}
        if isinstance(signals, xr.DataArray):
            single = [dim for dim in self.dims if self.sizes[dim] == 1 and dim not in signals.dims]
            self.signals = signals.expand_dims(single)
            if lacking := [dim for dim, size in self.sizes.items() if size > 1 and dim not in signals.dims]:
                raise InputError(
                    f"The signals lack the result's dimension {listed(lacking)}. Rename theirs, or select "
                    "one value of it in the result."
                )

    def masked(self, array: xr.DataArray) -> xr.DataArray:
        return array.where(_column(self.result, PADDING) == 0) if PADDING in self.result.coords else array

    def numbers(self, name: str) -> xr.DataArray:
        column = _column(self.result, name)
        values, labels = encode(column)
        if labels and not all(isinstance(label, int | float) for label in labels):
            raise InputError(f"{name!r} holds labels, which have no slope. Recode them as numbers.")
        array = self.masked((column if labels else column.copy(data=values)).astype(float))
        if infinite := int(np.isinf(array).sum()):
            raise InputError(
                f"{name!r} is infinite on {infinite} trials. To leave them out, make them NaN, as with "
                f"result.where(np.isfinite(result[{name!r}]))."
            )
        return array

    def covariate(self, name: str) -> np.ndarray:
        """Return its columns of the design, (subject, trial, column)."""
        column = _column(self.result, name)
        if column.name in self.dims[:-1]:
            codes, count = np.arange(column.size), column.size
        else:
            codes, labels = encode(column)
            count = len(labels or ())
        values, others = self.flattened(column.copy(data=codes) if count else self.numbers(name))
        if others.dims:
            raise InputError(f"The covariate {name!r} varies along {listed(others.dims)}. Select one value.")
        return np.where(np.isnan(values), np.nan, values == np.arange(count)) if count else values

    def flattened(self, array: xr.DataArray) -> tuple[np.ndarray, xr.DataArray]:
        """Return the values as (subject, trial, model), and an array with the labels of the models."""
        models = array.isel(dict.fromkeys(self.sizes, 0), drop=True, missing_dims="ignore")
        values = array.variable.to_base_variable().set_dims({**self.sizes, **models.sizes}).values
        return values.reshape(self.sizes[self.by], -1, models.size), models

    def each_subject(self, estimate: Callable[[int, np.ndarray], Any], models: xr.DataArray) -> xr.Dataset:
        """Apply each subject's estimator, which maps (trial, signal) to arrays of (model, signal)."""
        found, subjects = [], []
        for label, subject, (rows, signals) in self._recordings():
            like = signals.isel({TRIAL: 0}, drop=True)
            if shared := set(like.dims) & set(models.dims):
                raise InputError(
                    f"Both the outputs and the signals vary along {listed(shared)}. Select one value."
                )
            values, function = signals.values.reshape(len(rows), -1), estimate(subject, rows)
            step, parts = max(_CELLS_AT_ONCE // len(rows), 1), []
            for start in range(0, like.size, step):
                if np.isinf(chunk := values[:, start : start + step]).any():
                    raise InputError("Some signals are infinite. To leave them out, make them NaN.")
                parts.append(function(chunk))
            dims, shape = (*models.dims, *like.dims), (*models.shape, *like.shape)
            variables = {
                name: (dims, np.hstack([p[name] for p in parts]).reshape(shape)) for name in parts[0]
            }
            found.append(xr.Dataset(variables, {**models.coords, **like.coords}))
            subjects.append(label)
        if subjects == [None]:
            return found[0]
        for dim in found[0].indexes.keys() - {CHANNEL}:
            if not all(own.indexes[dim].equals(found[0].indexes[dim]) for own in found):
                raise InputError(f"The subjects' epochs differ in {dim}. Crop or resample them alike.")
        if CHANNEL in found[0].indexes and not isinstance(self.signals, xr.DataArray):
            channels = list(dict.fromkeys(name for own in found for name in own[CHANNEL].values.tolist()))
            found = [own.reindex({CHANNEL: channels}, fill_value={"trials": 0}) for own in found]
        joined = xr.concat(found, self.by, coords="minimal", compat="override", join="exact")
        return (
            joined.assign_coords({self.by: subjects})
            .transpose(*models.dims, self.by, ...)
            .assign_attrs(by=self.by)
        )

    def _recordings(self) -> Iterator[tuple[Any, int, _Recording]]:
        """Yield each subject's id, their position in the result, and their recording."""
        signals, by, count = self.signals, self.by, self.sizes[self.by]
        if isinstance(signals, xr.DataArray):
            if signals.dtype.kind not in "biuf" or not signals.size:
                raise InputError(f"The signals must be real numbers, not {signals.size} of {signals.dtype}.")
            positions = np.ix_(*(self._positions(dim) for dim in self.dims))
            rows = np.ravel_multi_index(positions, [self.sizes[dim] for dim in self.dims]).ravel()
            if by not in signals.dims:
                yield None, 0, (rows, self._stacked(signals))
                return
            places = self._positions(by) if by in self.result.dims else np.zeros(signals.sizes[by], int)
            labels = self.result[by].values[places] if by in self.result.indexes else signals[by].values
            for at, (label, place) in enumerate(zip(labels.tolist(), places, strict=True)):
                yield label, place, (rows, self._stacked(signals.isel({by: at})))
            return
        ids = self.result[by].values.tolist() if by in self.result.dims else None
        if not isinstance(signals, Mapping):
            each = signals if isinstance(signals, list | tuple) else [signals]
            if ids is not None and len(each) != count:
                raise InputError(
                    f"There are {count} subjects and {len(each)} sets of signals. Give a DataArray, or MNE "
                    "epochs for each subject, as in {'01': epochs, ...}."
                )
            signals = dict(zip(ids or (range(len(each)) if len(each) > 1 else [None]), each, strict=True))
        if not signals:
            raise InputError("There are no signals.")
        places = self._found(by, list(signals)) if ids else np.zeros(len(signals), int)
        real = self.flattened(self.masked(xr.DataArray(1.0)))[0][..., 0] == 1
        for (label, epochs), place in zip(signals.items(), places, strict=True):
            whose = "The epochs" if label is None else f"The epochs of {by} {label!r}"
            yield (
                ids[place] if ids else label,
                place,
                _from_epochs(epochs, np.flatnonzero(real[place]), whose),
            )

    def _stacked(self, signals: xr.DataArray) -> xr.DataArray:
        ordered = signals.transpose(*self.dims, ...)
        others = ordered.dims[len(self.dims) :]
        coords = {
            name: own.variable
            for name, own in ordered.coords.items()
            if own.dims and set(own.dims) <= set(others)
        }
        return xr.DataArray(
            ordered.values.reshape(-1, *ordered.shape[len(self.dims) :]), coords, (TRIAL, *others)
        )

    def _positions(self, dim: Hashable) -> np.ndarray:
        """Where each of the signals' labels is in the result."""
        if dim in self.signals.indexes:
            return self._found(dim, self.signals[dim].values.tolist())
        if self.signals.sizes[dim] != self.result.sizes[dim]:
            raise InputError(
                f"The signals have {self.signals.sizes[dim]} values of {dim!r}, and the result has "
                f"{self.result.sizes[dim]}. Give the signals a coordinate that says which they are."
            )
        return np.arange(self.result.sizes[dim])

    def _found(self, dim: Hashable, labels: list[Any]) -> np.ndarray:
        """Ids match by meaning, so that 1 is "01", unless that would make two of them one."""
        known = self.result[dim].values.tolist()
        key: Any = meaning if len(set(map(meaning, known))) == len(known) else str
        places = {key(label): at for at, label in enumerate(known)}
        if unknown := [label for label in labels if key(label) not in places]:
            raise InputError(f"The signals have {dim} {listed(unknown)}, and the result has {listed(known)}.")
        if len(set(map(key, labels))) < len(labels):
            raise InputError(f"The signals have some {dim} twice.")
        return np.array([places[key(label)] for label in labels])


def _from_epochs(epochs: Any, rows: np.ndarray, whose: str) -> _Recording:
    """Match epochs to the `rows` of a subject's trials. MNE's log of drops says which were rejected."""
    if not hasattr(epochs, "drop_log"):
        raise InputError(f"`signals` must be a DataArray or MNE epochs, not a {type(epochs).__name__}.")
    values = epochs.get_data()  # This rejects bad epochs, so it comes before the log is read.
    wanted = [at for at, reasons in enumerate(epochs.drop_log) if "IGNORED" not in reasons]
    for events in (np.sort(epochs.selection), wanted, range(len(epochs.drop_log))):
        if len(events) == len(rows) and len(values):
            break
    else:
        raise InputError(
            f"{whose} number {len(values)}, or {len(wanted)} with the dropped ones, but the result has "
            f"{len(rows)} trials. Make an epoch for each trial, and join runs with mne.concatenate_epochs."
        )
    kinds = dict(zip(epochs.ch_names, epochs.get_channel_types(), strict=True))
    kept = [name for name, kind in kinds.items() if kind != "stim" and name not in epochs.info["bads"]]
    if values.shape[1] == len(kinds):  # A time-frequency array has already left the bad channels out.
        values = values[:, np.isin(list(kinds), kept)]
    coords = {CHANNEL: kept, **({"frequency": epochs.freqs} if values.ndim > 3 else {}), "time": epochs.times}
    return rows[np.searchsorted(events, epochs.selection)], xr.DataArray(values, coords, (TRIAL, *coords))


def cluster_test(
    regression: xr.Dataset,
    *,
    adjacency: Any = None,
    threshold: float | None = None,
    tail: int = 0,
    permutations: int = 1024,
    seed: int = 0,
) -> xr.Dataset:
    """Test each output's slopes against zero over subjects, with MNE's cluster permutation test.

    Successive times and frequencies are neighbours. The test corrects for channels and times, not outputs.

    Args:
        regression: A result of `regress`.
        adjacency: Which channels are neighbours: MNE epochs or their `info`, or a matrix in the order of the
            channels. Without it, no cluster spans channels.
        threshold: The size of t that joins a cluster. By default that of p = 0.05.
        tail: 1 or -1 to test only positive or only negative slopes.

    Returns:
        At each point its `t`, the number of its `cluster` and that cluster's `p_value`. Clusters count from 1
        in order of mass. Outside them the number is 0 and the p-value is 1.
    """
    try:
        import mne
    except ImportError:
        raise InputError("The cluster test needs MNE. Install surprise-ppl's `mne` extra.") from None
    if not isinstance(regression, xr.Dataset) or "model_dims" not in regression.attrs:
        raise InputError("Give the Dataset that sp.regress returned, or a selection from it.")
    slopes, by = regression["slope"].drop_attrs(deep=False), regression.attrs.get("by")
    if slopes.sizes.get(by, 1) < 2:
        raise InputError("A group test needs two or more subjects.")
    ARGUMENT.require(tail in (-1, 0, 1), "tail", tail, "-1, 0 or 1")
    ARGUMENT.whole(2, permutations=permutations)
    if threshold is None:
        threshold = stats.t.isf(0.05 if tail else 0.025, slopes.sizes[by] - 1)
    ARGUMENT.positive(threshold=threshold)
    models = [dim for dim in slopes.dims if dim in regression.attrs["model_dims"]]
    slopes = slopes.transpose(*models, by, ...)
    points = slopes.dims[len(models) + 1 :]
    if adjacency is not None and CHANNEL not in points:
        raise InputError(f"`adjacency` is for a dimension named {CHANNEL!r}, and there is {listed(points)}.")
    neighbours = mne.stats.combine_adjacency(1, *(_neighbours(slopes[dim], adjacency) for dim in points))

    like = slopes.isel({by: 0}, drop=True)
    each = slopes.values.reshape(-1, slopes.sizes[by], math.prod(slopes.sizes[dim] for dim in points))
    t, number, p_value = (np.full(each[:, 0].shape, fill) for fill in (np.nan, 0, 1.0))
    for model, values in enumerate(each):
        count, values = np.isfinite(values).sum(axis=0), np.nan_to_num(values)
        squares = (values**2).sum(axis=0)

        def statistic(
            flipped: np.ndarray, n: np.ndarray = count, squares: np.ndarray = squares
        ) -> np.ndarray:
            """Student's t over the subjects who have each point. Flipping signs leaves the squares alone."""
            total = flipped.sum(axis=0)
            spread = np.maximum(n * squares - total**2, _NEGLIGIBLE * squares + np.finfo(float).tiny)
            return total * np.sqrt(np.maximum(n - 1, 0)) / np.sqrt(spread)

        t[model] = np.where(count > 1, observed := statistic(values), np.nan)
        if not ((tail * observed if tail else np.abs(observed)) > threshold).any():
            continue
        _, clusters, p_values, _ = mne.stats.permutation_cluster_1samp_test(
            values,
            threshold * (tail or 1),
            permutations,
            tail,
            statistic,
            neighbours,
            buffer_size=None,
            verbose="error",
            rng=np.random.default_rng(seed),
        )
        for rank, at in enumerate(np.argsort([-abs(observed[own].sum()) for own in clusters]), 1):
            number[model][clusters[at]], p_value[model][clusters[at]] = rank, p_values[at]
    found = {"t": t, "cluster": number, "p_value": p_value}
    variables = {name: like.copy(data=values.reshape(like.shape)) for name, values in found.items()}
    return xr.Dataset(variables, attrs={"threshold": float(threshold), "tail": tail})


def _neighbours(labels: xr.DataArray, adjacency: Any) -> Any:
    """Along numbers, each point is next to the one after it. Channels and other labels have no such order."""
    import mne

    if labels.name != CHANNEL or adjacency is None:
        ordered = labels.name != CHANNEL and labels.dtype.kind in "iufm"
        return labels.size if ordered else sparse.eye_array(labels.size)
    if isinstance(info := getattr(adjacency, "info", adjacency), mne.Info):
        names = labels.values.tolist()
        if unknown := set(names) - set(info.ch_names):
            raise InputError(f"`adjacency` has no channel {listed(sorted(unknown))}.")
        with mne.use_log_level("error"):
            try:
                own = mne.pick_info(info, [info.ch_names.index(name) for name in names])
                own["bads"] = []
                matrix, known = mne.channels.find_ch_adjacency(own, None)
            except (ValueError, RuntimeError) as error:
                raise InputError(
                    f"MNE cannot find the channels' neighbours: {error} Select channels of one type, set "
                    "their montage, or give a matrix."
                ) from None
        order = [[name.replace(" ", "") for name in known].index(name.replace(" ", "")) for name in names]
        return sparse.csr_array(matrix)[order][:, order]
    if np.shape(adjacency) != (labels.size, labels.size):
        raise InputError(f"`adjacency` must be MNE's info, or a matrix with {labels.size} rows and columns.")
    return sparse.csr_array(adjacency if sparse.issparse(adjacency) else np.asarray(adjacency), dtype=float)
