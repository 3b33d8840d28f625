"""A sheet of a workbook as a grid of cells."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from surprise_ppl.data.grid import Grid, Layout
from surprise_ppl.data.header import ROWS_EXAMINED, find_header
from surprise_ppl.data.spelling import spell
from surprise_ppl.errors import InputError, listed, suggest


def read_excel(path: Path, layout: Layout) -> Grid:
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            names = workbook.sheet_names
            if layout.sheet is not None and str(layout.sheet) not in names:
                raise InputError(f"{path} has no sheet {layout.sheet!r}. {suggest(layout.sheet, names)}")
            names = names if layout.sheet is None else [str(layout.sheet)]
            sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            used = {sheet.name: sheet for sheet in sheets if sheet.start is not None}
    except CalamineError as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from None
    if not used:
        raise InputError(f"{path} is empty.")
    if len(used) > 1:
        raise InputError(f"{path} has several sheets: {listed(used)}. Choose one with sheet=.")

    [(name, sheet)] = used.items()
    assert sheet.start is not None
    place, first_line = f"{path}, sheet {name!r}", sheet.start[0] + 1
    rows = [[spell(cell) for cell in row] for row in sheet.to_python()]
    head = dict(enumerate(rows[: (layout.header or 0) + ROWS_EXAMINED], first_line))
    line = find_header(head, place, layout.header)
    start = line + 1 - first_line if line else 0
    columns = [pa.array(column[start:], pa.string()) for column in zip(*rows, strict=True)]
    return Grid(place, head.get(line), columns, first_line + np.arange(start, len(rows)))
