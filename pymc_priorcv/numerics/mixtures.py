"""Posterior summaries of quantities that are normal at each node, and so mixtures of normals, with no draws."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_priorcv.core import policy

from .summaries import TAIL, probabilities, trusted_only

#: A quantile is sought until a step is below this share of the components' typical sd, for at most so many rounds.
_RESOLUTION, _MOST_ROUNDS = 1e-3, 100
#: A tail is examined above this kurtosis. That of a Student-t with ten degrees of freedom, it is still far from heavy.
_KURTOSIS = 4
#: A tail's mass is read at these logs of multiples of the interval's further end.
_LOG_MULTIPLES = np.append(0, np.geomspace(0.02, 20, 31))
#: Nodes with less than this share of the mass under every row cannot move a quantile.
_WEIGHTLESS = 1e-10


def summarise_mixtures(
    weights: np.ndarray,
    means: np.ndarray,
    sds: np.ndarray,
    errors: Callable[[np.ndarray], np.ndarray],
    null: np.ndarray | float = 0,
    ci_prob: float = policy.INTERVAL,
) -> np.ndarray:
    """Return the posterior summaries of :func:`summarise` for quantities that are mixtures of normals.

    Each is Σ w N(m, s²), with (rows, nodes) weights w, and (nodes, quantities) m and s. The result is
    (rows, quantities, statistics). A *line* is one pair of a row and a quantity.

    ``errors`` gives the (lines, terms) error of sums from their (lines, nodes) influences.
    """
    shape = len(weights), means.shape[1]
    # From here on there is a line for each pair of a row and a quantity.
    w, m, s = weights.repeat(shape[1], axis=0), np.tile(means.T, (shape[0], 1)), np.tile(sds.T, (shape[0], 1))
    m, s = np.where(w > 0, m, 0), np.where(w > 0, s, 1)
    mean = (w * m).sum(axis=1)
    offsets = m - mean[:, None]
    variance_terms = w * (np.square(offsets) + np.square(s))
    sd = np.sqrt(variance_terms.sum(axis=1))
    mcse = np.linalg.norm(errors(w * offsets), axis=1)
    sd_error = np.linalg.norm(errors((variance_terms / np.square(sd[:, None]) - w) / 2), axis=1)
    p_positive = (w * ndtr(m / s)).sum(axis=1).clip(max=1)
    at_nodes = ndtr((m - np.resize(null, len(w))[:, None]) / s)
    p_above = (w * at_nodes).sum(axis=1).clip(max=1)
    p_mcse = np.linalg.norm(errors(w * (at_nodes - p_above[:, None])), axis=1)

    z, width = offsets / sd[:, None], s / sd[:, None]
    weighty = (weights > _WEIGHTLESS).any(axis=0) | np.isnan(weights).any()
    wanted, places = np.unique(probabilities(ci_prob).round(12), return_inverse=True)
    quantiles = _quantiles(w[:, weighty], z[:, weighty], width[:, weighty], wanted)
    lower, median, upper, low_tail, high_tail = quantiles[places]

    z2, width2 = np.square(z), np.square(width)
    heavy = ~((w * (z2 * (z2 + 6 * width2) + 3 * np.square(width2))).sum(axis=1) < _KURTOSIS)
    tail_index = np.zeros(len(w))
    if heavy.any():
        reach = np.maximum(high_tail - median, median - low_tail)
        tail_index[heavy] = _tail_index(w[heavy], (z - median[:, None])[heavy], width[heavy], reach[heavy])

    ends = mean + sd * lower, mean + sd * upper
    summary = np.stack([mean, sd, *ends, p_positive, mcse, mean + sd * median, p_above, p_mcse], axis=-1)
    summary[~np.isfinite(sd)] = np.nan
    return trusted_only(summary, tail_index, sd_error).reshape(*shape, summary.shape[-1])


@np.errstate(all="ignore")
def _quantiles(w: np.ndarray, m: np.ndarray, s: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the quantiles of standardised mixtures, as (probabilities, lines).

    Each is the x at which F(x) = Σ w Φ((x - m) / s) reaches its probability p.

    Newton's method solves Φ⁻¹(F(x)) = Φ⁻¹(p), which is nearly linear. A step that would leave the root's bracket, or
    is over half of the last, is replaced by bisection. The first bracket is Cantelli's inequality.
    """
    p = probabilities[:, None] + np.zeros(len(w))
    x = wanted = ndtri(p)
    low, high = -np.sqrt((1 - p) / p), np.sqrt(p / (1 - p))
    step, heights = 2 * (high - low), w / s
    resolution = _RESOLUTION / heights.sum(axis=1)
    for _ in range(_MOST_ROUNDS):
        z = (x[..., None] - m) / s
        probit = ndtri((w * ndtr(z)).sum(axis=2))
        slope = (heights * np.exp(-np.square(z) / 2)).sum(axis=2) * np.exp(np.square(probit) / 2)
        low, high = np.where(probit < wanted, x, low), np.where(probit < wanted, high, x)
        newton = (wanted - probit) / slope
        is_safe = (low <= x + newton) & (x + newton <= high) & (np.abs(newton) <= np.abs(step) / 2 + resolution)
        step = np.where(is_safe, newton, (low + high) / 2 - x)
        x = x + step
        if not (np.abs(step) > resolution).any():
            break
    return x


def _tail_index(w: np.ndarray, m: np.ndarray, s: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Return Hill's tail index of each mixture of normals, as (lines,).

    It is the mean of log(|x| / reach) over |x| > reach. Its numerator is ∫ P(|x| > reach eᵘ) du over u > 0.
    """
    limits = (np.exp(_LOG_MULTIPLES)[:, None] * reach)[..., None]
    beyond = (w * (ndtr((m - limits) / s) + ndtr((-m - limits) / s))).sum(axis=2)
    return np.trapezoid(beyond, _LOG_MULTIPLES, axis=0) / np.maximum(beyond[0], TAIL)
