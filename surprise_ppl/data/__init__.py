"""Tables in, labelled trials out, and results back to files."""

from surprise_ppl.data.arrays import encode, from_frame
from surprise_ppl.data.names import fold
from surprise_ppl.data.netcdf import read_netcdf, write_netcdf
from surprise_ppl.data.reading import read_trials
from surprise_ppl.data.writing import to_frame, write_table

__all__ = [
    "encode",
    "fold",
    "from_frame",
    "read_netcdf",
    "read_trials",
    "to_frame",
    "write_netcdf",
    "write_table",
]
