from functools import partial

import numpy as np
import pymc as pm
import pytest
from scipy.optimize import minimize, minimize_scalar
from support import FULL, linear, noted, quietly, regression, regression_data, slides_cv, slides_model

import pymc_priorcv as pcv
from pymc_priorcv.core.box import Box
from pymc_priorcv.core.settings import make_settings
from pymc_priorcv.engine.methods import descent
from pymc_priorcv.engine.surface import Surface
from pymc_priorcv.engine.sweep import Sweep
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.space import Space

X, Y = regression_data(80)


def optimize(*args, **options):
    return quietly(pcv.optimize_prior, *args, **options)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["loo", "waic", "free_energy", "waicr", "waicrs"])
def test_the_exact_optimum_is_found(criterion):
    def exact(log_scale):
        return linear(X, Y, [np.exp(log_scale)])[int(criterion == "free_energy")].item()

    result = optimize(regression(X, Y), {"beta.sigma": (0.01, 30)}, criterion=criterion, **FULL)
    regret = exact(np.log(result.best["beta.sigma"])) - minimize_scalar(exact, bounds=(-3, 2)).fun
    assert regret < (0.05 if criterion.startswith("waicr") else 0.02)
    assert result.plot().get_xscale() == "log"


@pytest.mark.parametrize("criterion", ["loo", "waic", "free_energy", "waicr"])
def test_gradients_match_finite_differences(criterion):
    box = Box({"beta.sigma": (np.full(3, 0.05), 3), "beta.mu": (-1, 1)})
    space = Space(Source(regression(X, Y)), [box.row(np.full(4, 0.5))])
    sweep = Sweep(space, make_settings(criterion, (), "reweight", 1, draws=200, tune=100, chains=2))
    surface, evaluator = Surface(sweep.problem, box), sweep.evaluator
    method, _ = evaluator.best(sweep.problem, sweep.problem.settings.criterion.need)
    if criterion == "waicr":
        objective = method.descent(surface).objective
    else:
        objective = partial(descent.objective, surface, method.points_near(sweep.problem, space.candidates[0]))
    for point in (np.array([0.5, 0.6, 0.7, 0.45]), np.array([0.2, 0.3, 0.1, 0.4])):  # The second is penalised.
        steps = 1e-4 * np.eye(4)
        numeric = [(objective(point + h)[0] - objective(point - h)[0]) / 2e-4 for h in steps]
        np.testing.assert_allclose(objective(point)[1], numeric, rtol=2e-3, atol=2e-3)


def test_two_keys_on_a_plain_scale(no_sampling):
    x = np.tile(Y + 1, 2)
    result = optimize(slides_model(x), {"mu": (-3, 3), "lam": (0, 0.5)}, criterion="waicr")
    exact = minimize(lambda v: slides_cv(x, *v), [0, 0.1], bounds=[(-3, 3), (0, 0.5)]).fun
    assert slides_cv(x, *result.best.values()) - exact < 0.002
    assert len(result.plot()) == 2


def test_the_better_of_two_minima_wins(no_sampling):
    with pm.Model() as model:
        t = pm.Data("t", 0.0)
        # Scale 0.35 is about the best. The dip at t = 1 reaches it, and the wider one at t = 4 does not.
        scale = 3 - 2.65 * pm.math.exp(-8 * (t - 1) ** 2) - 2.2 * pm.math.exp(-((t - 4) ** 2))
        pm.Normal("y", X @ pm.Normal("beta", 0, scale, shape=3), 1, observed=Y)
    assert optimize(model, {"t": (0, 6)}, criterion="waicr").best["t"] == pytest.approx(1, abs=0.2)


def test_an_optimum_at_a_bound_is_reported(no_sampling):
    with pytest.warns(pcv.PriorSelectionWarning, match="runs off to a bound.*below 2"):
        result = pcv.optimize_prior(regression(X, Y), {"beta.sigma": (2, 10)}, criterion="waicr")
    assert result.best == {"beta.sigma": 2}


def test_waicr_stops_where_it_is_reliable(no_sampling):
    noise = Y - X @ np.linalg.lstsq(X, Y)[0] + X @ [0.02, 0.02, 0.02]
    result = optimize(regression(X, noise), {"beta.sigma": (0.001, 10)}, criterion="waicr")
    assert noted(result, "ceases to be reliable")
    assert 0.45 < result.diagnostics["curvature"][0] <= 0.5


@pytest.mark.slow
def test_fifty_scales(no_sampling):
    X, y = regression_data(500, 50)
    model = regression(X, y)
    many = optimize(model, {"beta.sigma": (np.full(50, 0.02), 10)}, criterion="waicr")
    one = optimize(model, {"beta.sigma": (0.02, 10)}, criterion="waicr")
    assert "Tuning 50 hyperparameters overfits" in str(many)
    assert "only on the data that did the tuning" in str(many) and "Monte Carlo" not in str(many)
    assert many.table["waicr"][0] < one.table["waicr"][0]
    assert np.diff(linear(X, y, [many.best["beta.sigma"], one.best["beta.sigma"]], np.arange(500) // 10)[0]) > 0


@pytest.mark.slow
def test_a_grid_stands_in_where_there_is_no_gradient():
    result = optimize(lambda scale: regression(X, Y, scale), {"scale": (0.1, 3)}, criterion="waicr")
    assert noted(result, "stood in")
    exact = linear(X, Y, result.table["scale"])[0]
    assert exact[result.table["elpd_diff"].argmax()] - exact.min() < 0.02
