"""The Bayesian filter for a changing world, by listing every pattern of changes."""

from itertools import product

import numpy as np

from tests.oracle.arithmetic import mp
from tests.oracle.learning import log_evidence, posterior


def enumerate_changes(priors, sites, trials, hazard):
    """A dict of outputs for each trial. Each history is its probability with the data, and its blocks."""
    histories, rows = [(mp.one, list(priors))], []
    for trial in trials:
        held, options = histories, ((False, 1 - hazard), (True, hazard))
        branches = [
            (weight * chance, list(priors) if changed else kept, changed)
            for (weight, kept), (changed, chance) in product(held, options)
        ]
        histories, row = [branch[:2] for branch in branches], {}
        if trial.block is not None:
            row["prediction"] = _mean(histories, lambda b, t=trial: t.likelihood.prediction(b[t.block]))
        if trial.observed:

            def evidence(blocks, trial=trial):
                return mp.exp(log_evidence(blocks[trial.block], trial.likelihood))

            whole = _mean(histories, evidence)
            row["shannon"] = -mp.log(whole)
            row["log_bayes_factor"] = mp.log(evidence(priors) / _mean(held, evidence))
            histories = [(w * evidence(old) / whole, _updated(old, trial)) for w, old in histories]
            row["gamma"] = sum(w for (w, _), branch in zip(histories, branches, strict=True) if branch[2])
        for place, site in enumerate(sites):

            def of_blocks(statistic, place=place):
                return lambda blocks: np.array([block.summaries()[place][statistic] for block in blocks])

            mean, sd = of_blocks("mean"), of_blocks("sd")
            row[f"{site}_mean"] = centre = _mean(histories, mean)
            row[f"{site}_sd"] = (
                _mean(histories, lambda b, c=centre, m=mean, s=sd: s(b) ** 2 + (m(b) - c) ** 2) ** 0.5
            )
        rows.append(row)
    return rows


def _mean(histories, quantity):
    return sum(weight * quantity(blocks) for weight, blocks in histories)


def _updated(blocks, trial):
    return [posterior(b, trial.likelihood) if at == trial.block else b for at, b in enumerate(blocks)]
