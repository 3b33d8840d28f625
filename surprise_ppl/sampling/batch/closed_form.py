"""The conjugate engine's answers: `given` is one trial, and `data` is the next."""

from typing import Any

import numpy as np
import numpyro
from numpyro import handlers

from surprise_ppl.drivers.trajectory import trajectory
from surprise_ppl.errors import InputError
from surprise_ppl.model.sites import Message, run, sites_at
from surprise_ppl.sampling.batch.question import OUTPUTS, Question, improper
from surprise_ppl.sampling.montecarlo.estimates import Estimate


class ClosedForm:
    """Making one raises `InputError` if the model is not conjugate."""

    description = "the model is conjugate"

    def __init__(self, question: Question) -> None:
        batches = {"data": question.data, "given": question.given}
        for site in question.data.program.observed:
            if site.is_factor:
                raise InputError(
                    f'The model is not conjugate: site {site.name!r} is a factor. Use engine="auto".'
                )

        def is_hidden(message: Message) -> bool:
            return bool(message.get("is_observed")) and message["name"] not in question.space.conditions

        def observer(data: Any, given: Any = None) -> None:
            """Each argument is 0 on the trial that observes its batch, and NaN on the other."""
            with handlers.block(hide_fn=is_hidden):
                sites = run(question.data.model, lambda _: None)
            latents = {name: site["value"] for name, site in sites.items()}
            for (source, batch), marker in zip(batches.items(), (data, given), strict=True):
                with handlers.block():
                    observed = sites_at(batch.model, latents, batch.program.observed) if batch else {}
                for name, site in observed.items():
                    scaled = numpyro.sample
                    if site["scale"] is not None:
                        scaled = handlers.scale(numpyro.sample, site["scale"])
                    scaled(
                        name if source == "data" else f"{name} (given)",
                        site["fn"],
                        obs=site["value"] + marker,
                    )

        trials = {"given": [0.0, np.nan], "data": [np.nan, 0.0]} if question.given else {"data": [0.0]}
        results = trajectory(
            observer, trials, outputs=OUTPUTS, engine="conjugate", reference=question.reference
        )
        self._values = {name: float(np.asarray(values)[-1]) for name, values in results.items()}
        self.doubts: list[str] = []

    def estimate(self, output: str) -> Estimate:
        if output == "confidence_corrected" and np.isnan(self._values[output]):
            raise improper()
        return Estimate(self._values[output])
