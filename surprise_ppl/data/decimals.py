"""Numbers written with a decimal comma or in groups of thousands, respelt with a point."""

import pyarrow as pa
import pyarrow.compute as pc

from surprise_ppl.data.cells import matches, may_contain, mostly_numbers
from surprise_ppl.data.grid import Grid
from surprise_ppl.errors import InputError

_SPACES = " '’\u00a0\u202f"
_WITH_DECIMALS = r"^[+-]?[0-9]*[{mark}][0-9]+([eE][+-]?[0-9]+)?$"
_IN_THOUSANDS = r"^[+-]?[1-9][0-9]{{0,2}}([{groups}][0-9]{{3}})+([{mark}][0-9]*)?$"
_EITHER = r"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$"


def use_decimal_points(grid: Grid, decimal: str | None) -> None:
    """Without `decimal`, respells only what the file itself makes certain: 1,234 alone could be either."""
    if decimal is not None:
        grid.columns = [
            _respelt(column, decimal) if mostly_numbers(column) else column for column in grid.columns
        ]
        return
    if grid.delimiter != ";" and not any(may_contain(column, ",") for column in grid.columns):
        return
    numeric = {at: column for at, column in enumerate(grid.columns) if mostly_numbers(column)}
    commas, points = ({at for at in numeric if _proves(numeric[at], mark)} for mark in ",.")
    if points and grid.delimiter == ",":
        return
    for at, column in numeric.items():
        if at not in commas and (points or not (commas or grid.delimiter == ";")):
            continue
        if at not in points and (unsure := matches(column, _EITHER.format(mark="."))).any():
            raise InputError(
                f"{grid.place}, line {grid.lines[unsure.argmax()]}: the point in "
                f"{column[unsure.argmax()].as_py()!r} may mark decimals (use decimal='.') "
                "or thousands (use decimal=',')."
            )
        if commas:
            grid.columns[at] = _comma_to_point(column)


def _proves(column: pa.Array, mark: str) -> bool:
    if not may_contain(column, mark):
        return False
    decimals = column.filter(matches(column, _WITH_DECIMALS.format(mark=mark)))
    return not matches(decimals, _EITHER.format(mark=mark)).all()


def _respelt(column: pa.Array, mark: str) -> pa.Array:
    groups = _SPACES + ("." if mark == "," else ",")
    grouped = matches(column, _IN_THOUSANDS.format(groups=groups, mark=mark))
    column = pc.if_else(grouped, pc.replace_substring_regex(column, f"[{groups}]", ""), column)
    return _comma_to_point(column) if mark == "," else column


def _comma_to_point(column: pa.Array) -> pa.Array:
    if not may_contain(column, ","):
        return column
    numbers = matches(column, _WITH_DECIMALS.format(mark=","))
    return pc.if_else(numbers, pc.replace_substring(column, ",", "."), column)
