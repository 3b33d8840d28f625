"""Which of a table's first rows is its header."""

import re
from statistics import median_high

from surprise_ppl.data.spelling import MAYBE_MISSING, MISSING, NUMBER_LIKE
from surprise_ppl.errors import InputError

ROWS_EXAMINED = 200
_NUMBER_LIKE = re.compile(NUMBER_LIKE)
_OTHER_VALUES = {*MISSING, *MAYBE_MISSING, "True", "False", "TRUE", "FALSE", "true", "false"}


def find_header(rows: dict[int, list[str]], place: str, header: int | None) -> int:
    """The header's line among `rows`, which are keyed by line; 0 if the table has no header."""
    rows = {line: [cell.strip() for cell in row] for line, row in rows.items()}
    filled = {line: sum(map(bool, row)) for line, row in rows.items() if any(row)}
    if header and header not in filled:
        raise InputError(f"{place}: header={header}, but that line is blank or past the end.")
    if not filled:
        raise InputError(f"{place} is empty.")
    if header is not None:
        return header

    usual = median_high(filled.values())
    above: dict[int, int] = {}
    first_trial = None
    for line in filled:
        names = _count_names(rows[line])
        if filled[line] >= usual and any(map(_is_value, filter(None, rows[line]))):
            first_trial = line
            break
        above[line] = names
    if above and 2 * max(above.values()) > usual:
        return _best(above, rows, first_trial)
    if usual > 1:
        raise InputError(
            f"{place}, line {first_trial or min(filled)}: found values before any header. Add a row of "
            "column names, give its line with header=, or use header=0 if there is none. "
            "One column of numbers such as 1,5 needs decimal=','."
        )
    values = [rows[line][0] for line in filled]
    if values[0] == "0" and len(values) > 2 and all("." in value for value in values[1:3]):
        raise InputError(
            f"{place}, line {min(filled)}: '0' may be the first trial (use header=0), "
            f"or the name that pandas gives to a column (use header={min(filled)})."
        )
    return 0


def _best(names: dict[int, int], rows: dict[int, list[str]], first_trial: int | None) -> int:
    """The first row with the most names, passing over comments and a title that a blank row sets apart."""
    most = max(names.values())
    fullest = [line for line in names if names[line] == most]
    fullest = [line for line in fullest if not rows[line][0].startswith("#")] or fullest[-1:]
    # Only above numbers is it certain that the rows of text passed over are not trials.
    numbers_follow = first_trial is not None and any(map(_NUMBER_LIKE.match, rows[first_trial]))
    if numbers_follow and fullest[-1] - 1 not in names:
        return fullest[-1]
    return fullest[0]


def _count_names(row: list[str]) -> int:
    names = sum(not _is_value(cell) for cell in row)
    unnamed_index = names > 0 and not row[0]
    return names + unnamed_index


def _is_value(cell: str) -> bool:
    return cell in _OTHER_VALUES or bool(_NUMBER_LIKE.match(cell))
