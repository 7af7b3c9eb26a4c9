"""Each quantity's posterior with each unit, or each fold's other data, left out."""

from functools import partial

import numpy as np

from pymc_priorcv.engine.scoring.quantities import summaries as checked_summaries
from pymc_priorcv.numerics.latent.designs import scatter
from pymc_priorcv.numerics.pooling import normalise
from pymc_priorcv.numerics.summaries import STATISTICS, summarise

from .samples import Part, Samples


def rough_moves(samples: Samples) -> np.ndarray:
    """Return the (quantities,) largest move of each mean over the held-out posteriors, by plain weights and in sds."""
    assert samples.problem.quantities is not None
    values = samples.problem.quantities.at(samples.candidate, samples.draws)
    offsets = values - samples.weights @ values
    weights, _ = normalise(samples.plain_log_weights)
    return np.abs(np.nan_to_num(weights) @ offsets).max(axis=0) / np.sqrt(samples.weights @ np.square(offsets))


def summaries(samples: Samples, chosen: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
    """Summarise the ``chosen`` quantities under the whole posterior, and under each held-out posterior.

    The shapes are (quantities, statistics) and (posteriors, quantities, statistics). What cannot be trusted is NaN.
    """
    quantities = samples.problem.quantities
    assert quantities is not None

    def values_at(draws: np.ndarray) -> np.ndarray:
        return quantities.at(samples.candidate, draws)[:, chosen]

    summarised = partial(summarise, ci_prob=samples.problem.settings.ci_prob)
    [whole] = summarised(samples.weights[None], values_at(samples.draws), partial(_errors, samples.batches))
    result = np.full((samples.count, *whole.shape), np.nan)
    for part in samples.parts() if samples.is_settled else ():
        values, errors = values_at(part.draws), partial(_errors, part.batches)
        # Other units' own parameters were drawn again too, so a quantity that reads any needs each unit's alone.
        is_shared = part.before is None or np.array_equal(values, values_at(part.before), equal_nan=True)
        for rows, weights in part.weights():
            if is_shared:
                result[part.numbers[rows]] = summarised(weights, values, errors)
                continue
            for row, own in zip(range(rows.start, rows.stop), weights):
                result[part.numbers[row]] = summarised(own[None], values_at(_draws_of(part, row)), errors)
        result[part.numbers[~part.trusted]] = np.nan
    # What is withheld for all the data, as for mass beyond the draws, is no better known without a unit.
    of_engine = checked_summaries(samples.posteriors)[0, chosen]
    is_withheld = np.isnan(of_engine) & np.isin(STATISTICS, ("mean", "sd", "mcse"))
    is_withheld[np.isnan(of_engine).all(axis=1)] = True
    is_withheld |= quantities.is_claim[chosen, None] & np.isin(STATISTICS, ("lower", "upper"))
    return np.where(is_withheld, np.nan, whole), np.where(is_withheld, np.nan, result)


def _draws_of(part: Part, row: int) -> np.ndarray:
    """Return the draws for one posterior of a part: the original ones, with only its unit's own parameters redrawn."""
    assert part.before is not None
    draws = part.before.copy()
    draws[:, part.own[row]] = part.draws[:, part.own[row]]
    return draws


def _errors(batches: np.ndarray | None, influence: np.ndarray, _whole: np.ndarray) -> np.ndarray:
    """Return the Monte Carlo standard errors of some estimates as (rows,), from each draw's ``influence`` on them.

    Draws of one batch are summed first, and different batches are taken as independent.
    """
    if batches is not None:
        influence = (scatter(batches, batches.max() + 1) @ influence.T).T
    return np.linalg.norm(influence, axis=1)
