"""Predictors that are made from a series' own past, and those that are known ahead."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from support import quietly, regression

import pymc_priorcv as pcv
from pymc_priorcv.engine.targets.lags import made_from_near_lags

SIZE, HORIZON = 200, 8
T = np.arange(SIZE)
FEATURES = {
    "rounded": lambda y: y.round(),
    "indicator": lambda y: y > y.median(),
    "mean so far": lambda y: y.expanding().mean(),
    "median": lambda y: y.rolling(7).median(),
    "sd": lambda y: y.rolling(6).std(),
    "growth": lambda y: y.diff(2),
    "smoother": lambda y: y.ewm(span=10).mean(),
}


def series(seed):
    """It has a trend, a season, a step, and the weather in it."""
    weather, noise = lfilter([1], [1, -0.7], np.random.default_rng(seed).normal(size=(2, SIZE)))
    return pd.Series(noise + weather / 2 + T / 50 + 2 * np.sin(T / 3) + 2 * (T > 90)), weather


def is_refused(column, y):
    return made_from_near_lags(np.array(column, float)[:, None], y.to_numpy(), T, T - HORIZON + 1, HORIZON) is not None


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_is_refused_if_it_reaches_into_the_horizon(name):
    for y, _ in map(series, range(5)):
        assert is_refused(FEATURES[name](y.shift()), y)
        assert not is_refused(FEATURES[name](y.shift(HORIZON)), y)


@pytest.mark.parametrize("seed", range(5))
def test_what_is_known_ahead_passes(seed):
    y, weather = series(seed)
    temperature = np.sin(T / 3) + np.random.default_rng(seed + 9).normal(0, 0.3, SIZE)
    for column in (T, T > 90, T % 7 == 0, np.sin(T / 3), (T - 120).clip(0) ** 3, weather, temperature, y.shift(30)):
        assert not is_refused(column, y)


def test_a_refusal_can_be_overruled_and_the_summary_says_what_is_assumed(no_sampling):
    y, _ = series(0)
    model = regression(np.c_[y.shift().round().bfill()], y.to_numpy())
    with pytest.raises(ValueError, match="no forecast.*known_ahead=True"):
        pcv.cross_validate(model, cv=pcv.future(180, HORIZON))
    with pytest.raises(ValueError, match="no forecast"):
        pcv.cross_validate(model, cv=[(T[:origin], T[origin : origin + HORIZON]) for origin in (170, 180)])
    found = quietly(pcv.cross_validate, model, cv=pcv.future(180, HORIZON, known_ahead=True), method="auto")
    assert found.table["reliable"].all()
    assert "take each predictor's future values as known" in str(found)


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_ramps_and_splines_of_time_are_known_ahead(degree):
    """A knot near the middle bends where the series' distance from its median does."""
    time = np.arange(200)
    knots = np.linspace(0, 1, 26)[1:-1]
    ramps = np.maximum(time[:, None] / 199 - knots, 0) ** degree
    for seed in range(5):
        series = np.random.default_rng(seed).normal(1, 0.5, 200).cumsum()
        assert made_from_near_lags(ramps, series, time, time - 19, 20) is None
