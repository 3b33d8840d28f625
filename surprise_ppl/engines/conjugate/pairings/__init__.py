"""The conjugate pairs of prior and likelihood. Each module recognises its own in a traced model."""

import numpyro.distributions as dist

from surprise_ppl.engines.conjugate.pairing import NotConjugateError, Pairing
from surprise_ppl.engines.conjugate.pairings import locations, probabilities, rates
from surprise_ppl.model.program import Program


def recognise(program: Program) -> Pairing:
    latents = program.latents
    if any(site.kind in (dist.Normal, dist.MultivariateNormal) for site in latents):
        return locations.Locations(program)
    if len(latents) > 1:
        raise NotConjugateError(f"it has several latent sites, {latents[0].name!r} and {latents[1].name!r}")
    if latents[0].kind in probabilities.PRIORS:
        return probabilities.Probabilities(program)
    if latents[0].kind in rates.PRIORS:
        return rates.Rates(program)
    raise NotConjugateError(f"site {latents[0].name!r} has a {latents[0].label} prior")
