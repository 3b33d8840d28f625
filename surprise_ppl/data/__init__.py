"""Tables in, labelled trials out, and results back to files."""

from surprise_ppl.data.labels import encode
from surprise_ppl.data.names import fold
from surprise_ppl.data.padding import from_frame

__all__ = ["encode", "fold", "from_frame"]
