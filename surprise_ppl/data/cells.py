"""What the text of a cell means (a number, a flag, a code, a label or nothing), and finding it by value."""

import re
from collections.abc import Hashable, Iterable, Mapping
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from surprise_ppl.data.names import as_list
from surprise_ppl.errors import InputError, listed, suggest

TEXT = pd.StringDtype("pyarrow")
MISSING = ("", "n/a", "N/A", "#N/A", "nan", "NaN", "NAN", "<NA>")
# Missing among numbers. Among labels they may be labels: a null trial, a response of None, the syllable NA.
MAYBE_MISSING = ("NA", "None", "null", "NULL")
ABSENT = MISSING + MAYBE_MISSING

NUMBER = r"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,4})?|(?i:inf|infinity))$"
# Also what is meant as a number but does not read as one: 1,5 or 1 200 or 12% or (3).
NUMBER_LIKE = NUMBER + "|^[-+−–($€£ ]*[.,]?[0-9][0-9.,'’ \u00a0\u202f]*([eE][+-]?[0-9]+)?[-%)€]?$"
BOOLEAN = "^(?i:true|false)$"
_INTEGER = "^[+-]?[0-9]{1,18}$"
_ID = "^0[0-9]+$|^[0-9]{19,}$"
_CODE = r"^[0-9]+$|^[1-9][0-9]*(\.[1-9][0-9]*|E[0-9]+)$"

_SPACES = " '’\u00a0\u202f"
_WITH_DECIMALS = r"^[+-]?[0-9]*[{mark}][0-9]+([eE][+-]?[0-9]+)?$"
_IN_THOUSANDS = r"^[+-]?[1-9][0-9]{{0,2}}([{groups}][0-9]{{3}})+([{mark}][0-9]*)?$"
_DECIMALS_OR_THOUSANDS = r"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$"

# PsychoPy and jsPsych write a response as a list, even if there is one or none: [0.53], ['left'], [].
_ITEM = r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?|[Tt]rue|[Ff]alse|-?inf"
_LIST_OF_ONE = rf"""^\[ *(?:({_ITEM})|'([^']+)'|"([^"]+)"|np\.\w+\((?:({_ITEM})|'([^']+)')\)) *\]$"""
_ITS_ITEM = r"\1\2\3\4\5"
_EMPTY_LIST = r"""^\[ *(None|null|nan|NaN|''|"")? *\]$"""
_LONGER_LIST = r"^\[.+,.+\]$"

_FIX = "with `recode`, or list the labels in `categories`."
_CELLS_SAMPLED = 1000


def spell(value: object) -> str:
    """A value as the text of a cell."""
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return str(value).strip()


def meaning(value: object) -> Hashable:
    """What is equal between spellings of one value, such as 1, "1.0", "01" and True. None if missing."""
    text = spell(value)
    if text.startswith("["):
        text = without_brackets(pa.array([text]))[0].as_py()
    if text in MISSING:
        return None
    if re.match(NUMBER, text):
        return Decimal(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def without_brackets(cells: pa.Array) -> pa.Array:
    """A list of one value becomes that value, and an empty list a missing one. Longer lists stay."""
    if not may_contain(cells, "["):
        return cells
    cells = pc.replace_substring_regex(cells, _EMPTY_LIST, "n/a")
    return pc.replace_substring_regex(cells, _LIST_OF_ONE, _ITS_ITEM)


def is_name(cell: str) -> bool:
    """Whether the cell is neither a number, nor a flag, nor missing."""
    return cell not in ABSENT and not re.match(f"{NUMBER_LIKE}|{BOOLEAN}", cell)


def is_filled(cells: pa.Array) -> np.ndarray:
    return pc.binary_length(cells).to_numpy() > 0


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def may_contain(cells: pa.Array, mark: str) -> bool:
    """A search of the raw bytes, which is many times quicker than one of each cell."""
    text = cells.buffers()[2]
    return text is not None and mark.encode() in text.to_pybytes()


def mostly_numbers(cells: pa.Array) -> bool:
    present = _missing_to_null(cells, ABSENT).drop_null()
    sample = present.take(np.linspace(0, len(present) - 1, min(len(present), _CELLS_SAMPLED), dtype=int))
    return 2 * int(matches(sample, f"{NUMBER_LIKE}|{BOOLEAN}").sum()) >= len(sample) > 0


def as_floats(cells: pa.Array) -> np.ndarray:
    """The cells that are finite numbers, and NaN for the others."""
    numbers = pc.cast(pc.if_else(matches(cells, NUMBER), cells, None), pa.float64())
    return np.nan_to_num(numbers.to_numpy(zero_copy_only=False), nan=np.nan, posinf=np.nan, neginf=np.nan)


def proves_decimal_mark(cells: pa.Array, mark: str) -> bool:
    """Whether some number has the mark where it cannot separate thousands, as in 0,512 or 1,5."""
    if not may_contain(cells, mark):
        return False
    decimals = cells.filter(matches(cells, _WITH_DECIMALS.format(mark=mark)))
    return not may_be_thousands(decimals, mark).all()


def may_be_thousands(cells: pa.Array, mark: str) -> np.ndarray:
    return matches(cells, _DECIMALS_OR_THOUSANDS.format(mark=mark))


def with_decimal_points(cells: pa.Array, mark: str) -> pa.Array:
    """Respells numbers whose decimal mark is `mark`, with a point and without separators of thousands."""
    groups = _SPACES + ("." if mark == "," else ",")
    grouped = matches(cells, _IN_THOUSANDS.format(groups=groups, mark=mark))
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, f"[{groups}]", ""), cells)
    decimals = matches(cells, _WITH_DECIMALS.format(mark=mark))
    return pc.if_else(decimals, pc.replace_substring(cells, mark, "."), cells)


def is_text(column: pd.Series) -> bool:
    """Text, or a mix that only text can hold. Dates, nested values and declared categories are not."""
    return pd.api.types.infer_dtype(column, skipna=True) in ("string", "mixed", "mixed-integer") and (
        column.dtype != object or all(map(pd.api.types.is_scalar, column))
    )


def looks_like_ids(column: pd.Series) -> bool:
    """Whether the cells have leading zeros or very many digits, which numbers would lose."""
    cells = as_text(column)
    return not may_contain(cells, ".") and bool(matches(cells, _ID).any())


def looks_like_codes(column: pd.Series) -> bool:
    """Whether the cells are spelt as codes such as 1.9, 1.10 and 2E3 are, and as no program writes numbers.

    A sign, or a fraction such as 0.5 or 1.05, shows that they are measurements after all.
    """
    cells = _missing_to_null(as_text(column), ABSENT).drop_null()
    if not all(matches(part, _CODE).all() for part in (cells[:_CELLS_SAMPLED], cells)):
        return False
    cells = cells.unique()
    tenth_after_ninth = matches(cells, r"\.10$").any() and matches(cells, r"\.[0-9]$").any()
    return bool(tenth_after_ninth or matches(cells, "E").any() or same_number(column))


def same_number(column: pd.Series) -> list[str]:
    """Two codes that would become one number, such as 1.1 and 1.10, if there are any."""
    spellings: dict[Hashable, str] = {}
    for code in as_text(column).unique().drop_null().to_pylist():
        is_code = re.match(_CODE, code) and not re.match(_ID, code)
        if is_code and (other := spellings.setdefault(meaning(code), code)) != code:
            return [other, code]
    return []


def typed(column: pd.Series) -> pd.Series:
    """Numbers or booleans if every cell is one or is missing; otherwise labels."""
    values = _missing_to_null(as_text(column), ABSENT)
    if may_contain(values, "−"):
        values = pc.replace_substring_regex(values, "^−", "-")
    first = values.drop_null()[:1]
    if len(first) == 0:
        return pd.Series(np.nan, column.index)
    if matches(first, NUMBER)[0] and (numbers := _numbers(values)) is not None:
        return pd.Series(numbers, column.index)
    if matches(first, BOOLEAN)[0] and matches(values.unique().drop_null(), BOOLEAN).all():
        return pd.Series(pd.BooleanDtype().__from_arrow__(pc.cast(values, pa.bool_())), column.index)
    return labels(column)


def typed_as_ids(column: pd.Series) -> pd.Series:
    """Like `typed`, but the cells stay text if numbers would merge or respell them."""
    text = labels(column)
    if looks_like_ids(text) or looks_like_codes(text):
        return text
    values = typed(text)
    return values if values.nunique() == text.nunique() else text


def labels(column: pd.Series) -> pd.Series:
    return pd.Series(TEXT.__from_arrow__(_missing_to_null(as_text(column), MISSING)), column.index)


def doubt(column: pd.Series) -> tuple[int, str] | None:
    """A row, and the reason why it makes these labels unsafe to take as the classes of a model."""
    cells = as_text(column)
    distinct = cells.unique().drop_null()

    def at(label: str, reason: str) -> tuple[int, str]:
        return pc.index(cells, label).as_py(), f"{label!r} {reason}"

    if (lists := matches(distinct, _LONGER_LIST)).any() and not lists.all():
        return at(distinct[int(lists.argmax())].as_py(), f"holds several values. Map it to one {_FIX}")
    if mostly_numbers(cells):
        distinct = _missing_to_null(distinct, MAYBE_MISSING).drop_null()
        for pattern in (f"{NUMBER}|{BOOLEAN}", NUMBER):
            if len(stray := distinct.filter(~matches(distinct, pattern))):
                advice = (
                    "Give decimal='.' or ',', correct it" if matches(stray, NUMBER_LIKE)[0] else "Correct it"
                )
                return at(
                    stray[0].as_py(),
                    f"is not a number, though the column is mostly numbers. {advice}, map it with `recode` "
                    "(None is missing), or list the labels in `categories`.",
                )
        if twins := same_number(column):
            return at(
                twins[1],
                f"and {twins[0]!r} may be two codes or one number. List the codes in `categories`, or read "
                "numbers by naming the column in `columns` and giving decimal='.'.",
            )
        return at(
            distinct[0].as_py() if len(distinct) else cells.drop_null()[0].as_py(),
            "is kept as text because the column looks like ids or codes, such as those with leading zeros. "
            "Name it in `columns` to read numbers, or list the labels in `categories`.",
        )
    for label in distinct.to_pylist():
        if label in MAYBE_MISSING:
            return at(label, f"may be a label or a missing value. Map it to None {_FIX}")
    return near_duplicate(column)


def near_duplicate(column: pd.Series) -> tuple[int, str] | None:
    """A row whose label is probably another's, typed differently."""
    cells = as_text(column)
    spellings: dict[str, str] = {}
    for label in cells.unique().drop_null().to_pylist():
        if (other := spellings.setdefault(plainly(label), label)) != label:
            reason = f"{label!r} differs from {other!r} only in case or typing. Merge them {_FIX}"
            return pc.index(cells, label).as_py(), reason
    return None


def plainly(label: str) -> str:
    """A label without the differences that typing makes: case, spacing, width and a final point."""
    return " ".join(normalize("NFKC", label).casefold().split()).rstrip(".")


def as_text(column: pd.Series) -> pa.Array:
    cells = pa.array(column.map(spell) if column.dtype == object else column).cast(pa.large_string())
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def _missing_to_null(cells: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    missing = pc.is_in(cells, pa.array(markers, cells.type))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def _numbers(cells: pa.Array) -> np.ndarray | pd.arrays.IntegerArray | None:
    try:
        floats = pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    if may_contain(cells, ".") or not matches(cells.unique().drop_null(), _INTEGER).all():
        return floats
    return pd.Int64Dtype().__from_arrow__(pc.cast(pc.utf8_ltrim(cells, "+"), pa.int64()))


class Values:
    """A column's distinct values, where 1, "1" and "1.0" are one value and None is a missing one."""

    def __init__(self, column: pd.Series, place: str) -> None:
        self.column, self.place = column, place
        self.positions, distinct = pd.factorize(column, use_na_sentinel=False)
        self.spelt = [spell(value) for value in distinct]
        self._codes = is_text(column) and looks_like_codes(pd.Series(self.spelt, dtype=TEXT))
        self._by_meaning: dict[object, list[int]] = {}
        for at, text in enumerate(self.spelt):
            self._by_meaning.setdefault(meaning(text), []).append(at)

    def find(self, value: object) -> list[int]:
        found = self._by_meaning.get(meaning(value), [])
        exact = [at for at in found if self.spelt[at] == spell(value)]
        if self._codes and isinstance(value, float) and len(found) > 1:
            codes = listed(self.spelt[at] for at in found)
            raise InputError(f"{self.place}: the number {value} could mean {codes}. Put the code in quotes.")
        # Codes such as "1.1" and "1.10" differ, and so do ids such as "01" and "1" if the table has both.
        padded = any(self.spelt[at].startswith("0") and self.spelt[at][1:].isdecimal() for at in found)
        return (exact or found) if self._codes or padded else found

    def require(self, value: object, option: str) -> list[int]:
        if found := self.find(value):
            return found
        hint = suggest(value, [text for text in self.spelt if text])
        raise InputError(f"{self.place} never holds {value!r}, which `{option}` names. {hint}")

    def rows(self, found: list[int]) -> np.ndarray:
        return np.isin(self.positions, found)


def rows_where(wanted: object, *versions: Values, option: str = "where") -> np.ndarray:
    """The rows that hold a wanted value. Each is sought in the first version of the column that has it."""
    keep = np.zeros(len(versions[0].column), bool)
    for value in as_list(wanted):
        values = next((version for version in versions if version.find(value)), versions[0])
        keep |= values.rows(values.require(value, option))
    return keep


def recoded(values: Values, changes: object) -> pd.Series:
    """The column as text, with all the changes made at once."""
    if not isinstance(changes, Mapping):
        raise InputError(f"{values.place}: `recode` needs a mapping of old labels to new, not {changes!r}.")
    spelt = list(values.spelt)
    for old, new in changes.items():
        for at in values.require(old, "recode"):
            spelt[at] = spell(new)
    return pd.Series(pd.array(spelt, TEXT).take(values.positions), values.column.index)


def recoded_categories(declared: Iterable[object], changes: Mapping[Any, Any]) -> list[object]:
    new_of = {meaning(old): new for old, new in changes.items()}
    labels = (new_of.get(meaning(label), label) for label in declared)
    return list({meaning(label): label for label in labels if meaning(label) is not None}.values())


def categorised(values: Values, categories: object) -> tuple[pd.Categorical, np.ndarray]:
    """The column with these categories, and which of its rows hold something else."""
    given = [spell(label) for label in as_list(categories)]
    labels = typed_as_ids(pd.Series(given, dtype=TEXT))
    if not given or len(set(given)) < len(given) or None in map(meaning, given):
        raise InputError(f"{values.place}: `categories` must be distinct and not missing: {listed(given)}.")
    numeric = labels.dtype.kind in "bif" and not labels.hasnans
    missing = values.find(None) + [at for marker in MAYBE_MISSING if numeric for at in values.find(marker)]
    other = -2
    codes = np.full(len(values.spelt), other)
    codes[missing] = -1
    for code, label in enumerate(given):
        codes[[at for at in values.find(label) if values.spelt[at] not in set(given) - {label}]] = code
    codes = codes[values.positions]
    column = pd.Categorical.from_codes(np.maximum(codes, -1), labels.tolist() if numeric else given)
    return column, codes == other
