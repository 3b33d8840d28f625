"""The measures when the belief is the model's own, so that every density can be evaluated."""

import math

import numpy as np

from surprise_ppl.errors import InputError
from surprise_ppl.sampling.batch.densities import Factors, Sampled, product, traced_terms
from surprise_ppl.sampling.batch.divergence import divergence
from surprise_ppl.sampling.batch.question import Question, UnavailableError, improper
from surprise_ppl.sampling.batch.supplied import Supplied, misfit_doubts
from surprise_ppl.sampling.montecarlo.estimates import Estimate
from surprise_ppl.sampling.montecarlo.nuts import Draws, Effort
from surprise_ppl.sampling.montecarlo.space import Space
from surprise_ppl.sampling.montecarlo.tails import unbounded_site

_MOST_DIVERGENT = 0.01


class FromDensity:
    def __init__(self, question: Question, effort: Effort, posterior: Supplied | None = None) -> None:
        self._question, self._effort, self._supplied = question, effort, posterior
        earlier = question.given is not None
        after = Factors(prior=True, given=earlier, data=True)
        every = np.ones(len(question.space.latents))
        self.space: Space = question.space.facing(
            lambda space: product(traced_terms(question, space), after, every), effort.rng("circles")
        )
        self._terms = traced_terms(question, self.space)
        self._known: dict[Factors, Sampled] = {}
        self.belief = self._sampled("belief", Factors(prior=True, given=earlier))
        self._posterior = self._sampled("posterior", after)
        self.doubts: list[str] = []

        if posterior and self.space.size:
            draws = self._posterior.accept(posterior.on(self.space))
            self.doubts += misfit_doubts(self._posterior.density, draws, self.space, effort.rng("misfit"))

    @property
    def description(self) -> str:
        if not self.space.size:
            return "every configuration of the discrete sites is enumerated"
        return f"bridge sampling, with {'the supplied' if self._supplied else 'NUTS'} draws of the posterior"

    def _sampled(self, name: str, factors: Factors) -> Sampled:
        return self._known.setdefault(factors, Sampled(name, factors, self.space, self._terms, self._effort))

    def estimate(self, output: str) -> Estimate:
        belief, posterior = self._proper(self.belief), self._posterior
        used = [belief, posterior]
        if output == "shannon":
            estimate = belief.log_normaliser - posterior.log_normaliser
        elif output == "log_bayes_factor":
            prior = self._proper(self._sampled("prior", Factors(prior=True)))
            alone = self._sampled("posterior of `data` alone", Factors(prior=True, data=True))
            estimate = self.estimate("shannon") + alone.log_normaliser - prior.log_normaliser
            used += [prior, alone]
        else:
            if output == "confidence_corrected":
                used[1] = self.scaled_likelihood(posterior.draws)
            first, second = used[::-1] if output == "bayesian" else used
            estimate, doubts = divergence(first, second, self.space, self._question.sites, self._effort)
            self.doubts += doubts
        self.doubts += [doubt for one in used for doubt in one.doubts]
        return estimate

    def _proper(self, belief: Sampled) -> Sampled:
        if not self.space.normalised and (
            site := unbounded_site(belief.density, self.space, self._posterior.draws)
        ):
            raise InputError(
                f"The {belief.name} is improper at site {site!r}, so nothing has a probability under it. "
                "Give the site a proper prior, or pass enough earlier data as `given`."
            )
        return belief

    def scaled_likelihood(self, near: Draws) -> Sampled:
        """`near` are draws at which the likelihood is not negligible."""
        question = self._question
        if question.reference == "flat" or question.given:
            self._require_every_block_read(near)
        if question.reference == "prior":
            self._proper(self._sampled("prior", Factors(prior=True)))
            return self._sampled("scaled likelihood", Factors(prior=True, data=True))
        scaled = self._sampled("scaled likelihood", Factors(data=True))
        if site := unbounded_site(scaled.density, self.space, near):
            raise improper(site)
        # Chains that drift off are the sign of a ridge that the probe lost.
        diverging = np.mean(scaled.draws.stats.get("diverging", 0))
        if diverging > _MOST_DIVERGENT or len(scaled.doubts) > bool(diverging):
            raise UnavailableError(
                f"The scaled likelihood may be improper under the flat reference. {scaled.doubts[-1]} "
                'Or use reference="prior".'
            )
        return scaled

    def _require_every_block_read(self, near: Draws) -> None:
        """The measure concerns only the independent blocks that are read. Draws can't leave others out."""
        program, space = self._question.data.program, self.space
        if not space.size or any(slot in program.forms for s in program.latents for _, slot in s.parameters):
            return
        likelihood = product(self._terms, Factors(data=True), np.zeros(len(space.latents)))
        is_read = (likelihood.gradients(near.rows[:: len(near.rows) // 16]) != 0).any(axis=0)
        for site in program.latents:
            blocks = is_read[space.owners == site.name].reshape(math.prod(site.batch_shape), -1).any(axis=1)
            if blocks.any() and not blocks.all():
                raise UnavailableError(
                    f"`data` say nothing of some elements of site {site.name!r}, and confidence_corrected "
                    "from draws can't leave those out. Declare only the elements that the batch reads."
                )
