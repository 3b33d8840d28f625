"""What the poster says of a single outcome: its surprise under narrow and wide beliefs, and the bound."""

from typing import Any

import numpy as np
import xarray as xr

from surprise_ppl import observers
from surprise_ppl.drivers.observe import observe
from surprise_ppl.experiments.claims import FAILS, HOLDS, Finding, across, whether
from surprise_ppl.rules import Delta, Rule, SMiLe

_OUTCOME = 2.0  # in sds of the noise, like the beliefs' widths
_WIDTHS = {"narrow": 0.25, "wide": 1.0}
_EXACT = 1e-8


def one_trial(noise: float, m: float) -> xr.Dataset:
    """Beliefs centred on 0 meet one outcome. Seeing it a second time gives its surprise after the update."""
    x = _OUTCOME * noise
    sds = xr.DataArray([noise * width for width in _WIDTHS.values()], {"belief": list(_WIDTHS)})

    def twice(rule: Rule, prior_sd: Any) -> xr.Dataset:
        params = {"prior_mean": 0.0, "prior_sd": prior_sd, "noise": noise}
        outputs = ["confidence_corrected", "belief_shift", "gamma"]
        result = observe(observers.gaussian, [x, x], rule=rule, params=params, outputs=outputs)
        return result.reset_coords(drop=True).drop_vars("trial")

    by_width = twice(SMiLe(m), noise * 2 ** np.linspace(-3, 3, 121)).isel(trial=0)
    path, smile = twice(Delta(np.linspace(0, 1, 501)), sds), twice(SMiLe(m), sds)
    surprise, shifts = smile.confidence_corrected.isel(trial=0), path.belief_shift.isel(trial=0)
    variables = {
        "sd": sds,
        "surprise": surprise,
        "surprise_by_sd": by_width.confidence_corrected,
        "surprise_after": path.confidence_corrected.isel(trial=1),
        "shift": shifts,
        "bound": shifts.isel(rate=-1, drop=True) * m * surprise / (1 + m * surprise),
        "smile_gamma": smile.gamma.isel(trial=0),
        "smile_shift": smile.belief_shift.isel(trial=0),
        "smile_surprise_after": smile.confidence_corrected.isel(trial=1),
    }
    return xr.Dataset(variables, attrs={"x": x, "noise": noise, "m": m})


def claims(result: xr.Dataset) -> dict[str, Finding]:
    curve, (narrow, wide) = result.surprise_by_sd, result.surprise.values
    turn = float(curve.idxmin())
    widest = f"{float(curve[-1]):.2f} at sd {float(curve.prior_sd[-1]):g}"
    rises, falls = turn > curve.prior_sd[0], turn < curve.prior_sd[-1]
    partly = rises and falls
    miss = float(abs(result.smile_shift - result.bound).max())
    after = result.surprise_after
    return {
        "An outcome is more surprising under a narrow belief than under a wide one (figure)": Finding(
            f"{narrow:.2f} nats at sd {float(result.sd[0]):g}, and {wide:.2f} at sd {float(result.sd[1]):g}",
            f"{HOLDS} up to sd {turn:g}" if partly else whether(rises),
        ),
        "Surprise decreases with confidence (text)": Finding(
            f"least at sd {turn:g}, where the noise's is {result.noise:g}; {widest}",
            f"{FAILS} below sd {turn:g}" if partly else whether(falls),
        ),
        "Learning lowers the outcome's surprise, and most at γ = 1": Finding(
            " and ".join(f"from {row[0]:.2f} to {abs(row[-1]):.2f} nats" for row in after.values.T),
            whether((after.diff("rate") < 0).all()),
        ),
        "Surprise after the update is a parabola in γ": across(
            {f"the {name} belief": _parabola(after.sel(belief=name)) for name in _WIDTHS},
            "Furthest from the best parabola, in nats, for",
        ),
        "Each bound B has one γ, which rises with it": Finding(
            f"SMiLe's shift of belief is within {max(miss, 1e-15):.0e} nats of B",
            whether((result["shift"].diff("rate") > 0).all() and miss < _EXACT),
        ),
    }


def _parabola(surprise: xr.DataArray) -> Finding:
    fitted = np.polynomial.Polynomial.fit(surprise.rate.values, surprise.values, 2)
    gap = np.abs(fitted(surprise.rate.values) - surprise.values).max()
    return Finding(f"{gap:.2f}", whether(gap < _EXACT))
