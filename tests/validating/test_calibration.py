"""The bands of the calibration plot, on simulated groups whose members share most of their error."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from pymc_priorcv.validating.plots import _calibration

CLUSTER = np.arange(900) % 30


def share_outside_the_band(rng, binary, bias):
    ranks = norm.cdf(bias + 0.8 * rng.normal(size=30)[CLUSTER] + 0.6 * rng.normal(size=900))
    chances = rng.choice([0.2, 0.5, 0.8], 900)
    cells = {"below": ranks, "at_most": ranks, "mean": chances, "observed": 1.0 * (ranks < chances)}
    _calibration(ax := Mock(), pd.DataFrame(cells | {"cluster": CLUSTER, "zero_or_one": binary}))
    (_, curve), (_, lower, upper) = ax.plot.call_args_list[0].args, ax.fill_between.call_args.args
    return np.mean((curve < lower - 1e-9) | (curve > upper + 1e-9))


@pytest.mark.parametrize("binary", [False, True])
def test_calibrated_groups_seldom_leave_the_band_and_biased_ones_do(binary):
    """A band for independent observations is left by over half of the calibrated data sets."""
    rng = np.random.default_rng(0)
    assert sum(share_outside_the_band(rng, binary, 0) > 0 for _ in range(30)) <= 5
    assert all(share_outside_the_band(rng, binary, 1) > 0.2 for _ in range(3))
