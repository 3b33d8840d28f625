"""A column of text cells as numbers, booleans or labels."""

from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from surprise_ppl.data.spelling import MAYBE_MISSING, MISSING, NUMBER, NUMBER_LIKE, ZERO_PADDED, spell

TEXT = pd.StringDtype("pyarrow")
_FIX = "with `recode`, or list the labels in `categories`."
_BOOLEAN = "(?i)^(true|false)$"
_INTEGER = "^[+-]?[0-9]{1,18}$"
_CELLS_SAMPLED = 1000


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def may_contain(cells: pa.Array, mark: str) -> bool:
    """A search of the raw bytes, which is many times quicker than one of each cell."""
    text = cells.buffers()[2]
    return text is not None and mark.encode() in text.to_pybytes()


def mostly_numbers(cells: pa.Array) -> bool:
    present = _missing_to_null(cells, MISSING + MAYBE_MISSING).drop_null()
    sample = present.take(np.linspace(0, len(present) - 1, min(len(present), _CELLS_SAMPLED), dtype=int))
    return 2 * int(matches(sample, f"{NUMBER_LIKE}|{_BOOLEAN}").sum()) >= len(sample) > 0


def is_text(column: pd.Series) -> bool:
    """Text, or a mix that only text can hold. Dates, nested values and declared categories are not."""
    return pd.api.types.infer_dtype(column, skipna=True) in ("string", "mixed", "mixed-integer") and (
        column.dtype != object or all(map(pd.api.types.is_scalar, column))
    )


def typed(column: pd.Series, *, keep_ids: bool) -> pd.Series:
    """Numbers or booleans if every cell is one or is missing; otherwise labels."""
    values = _missing_to_null(_arrow(column), MISSING + MAYBE_MISSING)
    if may_contain(values, "−"):
        values = pc.replace_substring_regex(values, "^−", "-")
    first = values.drop_null()[:1]
    if len(first) == 0:
        return pd.Series(np.nan, column.index)
    if matches(first, NUMBER)[0] and (numbers := _numbers(values, keep_ids)) is not None:
        return pd.Series(numbers, column.index)
    if matches(first, _BOOLEAN)[0] and matches(values.unique().drop_null(), _BOOLEAN).all():
        return pd.Series(pd.BooleanDtype().__from_arrow__(pc.cast(values, pa.bool_())), column.index)
    return labels(column)


def labels(column: pd.Series) -> pd.Series:
    return pd.Series(TEXT.__from_arrow__(_missing_to_null(_arrow(column), MISSING)), column.index)


def doubt(column: pd.Series) -> tuple[int, str] | None:
    """A row, and the reason why it makes these labels unsafe to take as the classes of a model."""
    cells = _arrow(column)
    distinct = cells.unique().drop_null()

    def at(label: str, reason: str) -> tuple[int, str]:
        return pc.index(cells, label).as_py(), f"{label!r} {reason}"

    if mostly_numbers(cells):
        distinct = _missing_to_null(distinct, MAYBE_MISSING).drop_null()
        for pattern in (f"{NUMBER}|{_BOOLEAN}", NUMBER):
            if len(stray := distinct.filter(~matches(distinct, pattern))):
                advice = (
                    "Give decimal='.' or ',', correct it" if matches(stray, NUMBER_LIKE)[0] else "Correct it"
                )
                return at(
                    stray[0].as_py(),
                    f"is not a number, though the column is mostly numbers. {advice}, map it with `recode` "
                    "(None is missing), or list the labels in `categories`.",
                )
        return at(
            distinct[0].as_py(),
            "is kept as text because the column looks like ids, with leading zeros or very many digits. "
            "Name it in `columns` to read numbers, or list the labels in `categories`.",
        )
    for label in distinct.to_pylist():
        if label in MAYBE_MISSING:
            return at(label, f"may be a label or a missing value. Map it to None {_FIX}")
    return near_duplicate(column)


def near_duplicate(column: pd.Series) -> tuple[int, str] | None:
    """A row whose label is probably another's, typed differently."""
    cells = _arrow(column)
    spellings: dict[str, str] = {}
    for label in cells.unique().drop_null().to_pylist():
        plain = " ".join(normalize("NFKC", label).casefold().split()).rstrip(".")
        if (other := spellings.setdefault(plain, label)) != label:
            reason = f"{label!r} differs from {other!r} only in case or typing. Merge them {_FIX}"
            return pc.index(cells, label).as_py(), reason
    return None


def _arrow(column: pd.Series) -> pa.Array:
    cells = pa.array(column.map(spell) if column.dtype == object else column, pa.large_string())
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def _missing_to_null(cells: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    missing = pc.is_in(cells, pa.array(markers, cells.type))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def _numbers(cells: pa.Array, keep_ids: bool) -> np.ndarray | pd.arrays.IntegerArray | None:
    try:
        floats = pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    if may_contain(cells, "."):
        return floats
    distinct = cells.unique().drop_null()
    if keep_ids and matches(distinct, f"{ZERO_PADDED}|^[0-9]{{19,}}$").any():
        return None
    if not matches(distinct, _INTEGER).all():
        return floats
    return pd.Int64Dtype().__from_arrow__(pc.cast(pc.utf8_ltrim(cells, "+"), pa.int64()))
