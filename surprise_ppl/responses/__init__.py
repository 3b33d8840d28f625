"""Response models say how an observer's beliefs become a person's responses. Each can score and simulate.

Each parameter is a number, a DataArray aligned by dimension name, or a NumPyro distribution to fit. One
that is left out gets a weak prior on the scale of the responses.
"""

from surprise_ppl.responses.base import Response
from surprise_ppl.responses.choice import Choice
from surprise_ppl.responses.continuous import Estimate, Linear
from surprise_ppl.responses.custom import Custom

__all__ = ["Choice", "Custom", "Estimate", "Linear", "Response"]
