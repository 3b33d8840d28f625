"""How tables spell numbers, missing values and labels."""

import re
from collections.abc import Hashable
from decimal import Decimal

import pandas as pd

MISSING = ("", "n/a", "N/A", "#N/A", "nan", "NaN", "NAN", "<NA>")
# Missing among numbers. Among labels they may be labels: a null trial, a response of None, the syllable NA.
MAYBE_MISSING = ("NA", "None", "null", "NULL")

NUMBER = r"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,4})?|(?i:inf|infinity))$"
# Also what is meant as a number but does not read as one: 1,5 or 1 200 or 12% or (3).
NUMBER_LIKE = NUMBER + "|^[-+−–($€£ ]*[.,]?[0-9][0-9.,'’ \u00a0\u202f]*([eE][+-]?[0-9]+)?[-%)€]?$"
ZERO_PADDED = r"^0[0-9]+$"

# A spreadsheet runs a cell that starts with one of these signs, unless an apostrophe comes first.
_FORMULA = "'*[=+@-]"
GUARDED_FORMULA = f"^'({_FORMULA})"


def guard_formula(text: str) -> str:
    return "'" + text if re.match(_FORMULA, text) else text


def guard_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """The table with all its text guarded, headings included."""
    cells = table.replace(f"^({_FORMULA})", r"'\1", regex=True)
    return cells.rename(columns=lambda name: guard_formula(str(name)))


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
    if text in MISSING:
        return None
    if re.match(NUMBER, text):
        return Decimal(text)
    return {"true": True, "false": False}.get(text.lower(), text)
