"""What is scored: terms, groups, and variables that cannot be scored."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.pytensorf import collect_default_updates
from pymc.step_methods.compound import Competence
from pytensor.tensor.random.op import RandomVariable
from support import noted, regression, regression_data, sweep

from pymc_priorcv.engine.targets import lags
from pymc_priorcv.model.density.offsets import offsets
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.space import Space
from pymc_priorcv.upstream import compat

pytestmark = pytest.mark.usefixtures("no_sampling")
X, Y = regression_data()
GRID = {"m.sigma": [1, 2]}


def space(model, groups=None):
    return Space(Source(model), [{"m.sigma": 1.0}], groups=groups)


def test_a_joint_density_from_marginalize_is_refused():
    extras = pytest.importorskip("pymc_extras")
    with pm.Model() as model:
        mean = pm.Normal("m") * pm.Bernoulli("z", 0.5, shape=30)
        pm.Normal("a", mean, observed=Y)
        pm.Normal("b", mean, observed=-Y)
    for names in (None, ["a"], ["b"]):
        with pytest.raises(ValueError, match="one joint density.*before marginalize"):
            sweep(extras.marginalize(model, ["z"]), GRID, var_names=names)


def scanned(m):
    def series(rho, size):
        def step(previous, rho):
            new = pm.Normal.dist(rho * previous)
            return new, collect_default_updates([new])

        return pytensor.scan(step, outputs_info=[pt.zeros(())], non_sequences=[rho], n_steps=30, strict=True)[0]

    return pm.CustomDist("y", m, dist=series, observed=Y)


def lagged_data(m):
    data = pm.Data("data", Y)
    return pm.Normal("y", m * data[:-1], observed=data[1:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("likelihood", "source"),
    [
        (scanned, "y"),
        (lagged_data, "y"),
        (lambda m: pm.Normal("y", m * Y[:-2], observed=Y[2:]), "y"),
        (lambda m: pm.CustomDist("y", m, logp=lambda y, m: -((y - m * pt.roll(y, 1)) ** 2), observed=Y), "y"),
        (lambda m: pm.Normal("y", m * pm.Normal("x", m, observed=X[:, 0]), observed=Y), "x"),
        (lambda m: pm.CustomDist("y", m, logp=lambda y, m: -((y - m) ** 2), observed=Y), None),
        (lambda m: pm.Normal("y", m, observed=(data := pm.Data("data", Y)), shape=data.shape), None),
    ],
)
def test_dependent_terms_are_noted(likelihood, source):
    with pm.Model() as model:
        likelihood(pm.Normal("m"))
    notes = [note.split(". ")[0] for note in space(model).notes if "depend" in note]
    assert notes == ([f"The terms of 'y' depend on observed values of {source!r}"] if source else [])


class ForestRV(RandomVariable):
    name, signature, dtype = "forest", "()->()", "float64"


class Forest(pm.Continuous):
    rv_op = ForestRV()

    @classmethod
    def dist(cls, **options):
        return super().dist([0.0], **options)

    def support_point(rv, size, _):
        return pt.zeros(size)

    def logp(value, _):
        return pt.zeros_like(value)


def test_a_prior_that_lives_in_a_step_method_is_refused(monkeypatch):
    def build(term):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("m") + term("f", shape=30), observed=Y)
        return model

    for model, grid in ((build(Forest), GRID), (build, {"term": [pm.Normal, Forest]})):
        with pytest.raises(ValueError, match="'f' lives in a step method of its own"):
            sweep(model, grid)

    class Grower(pm.Slice):
        @staticmethod
        def competence(var, has_grad):
            return Competence.IDEAL

    monkeypatch.setattr(compat, "STEP_METHODS", [*compat.STEP_METHODS, Grower])
    with pytest.raises(ValueError, match="'f' lives in the step method Grower"):
        sweep(build(lambda name, shape: pm.CustomDist(name, logp=pt.zeros_like, shape=shape)), GRID)
    assert space(build(pm.Normal)).observations.count == 30


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda mean, y: pm.HurdleGamma("y", 0.5, mu=mean, sigma=1, observed=y),
        lambda mean, y: pm.HurdlePoisson("y", 0.5, mean, observed=y),
        lambda mean, y: pm.ZeroInflatedPoisson("y", mean / (1 + mean), 2, observed=y),
        lambda mean, y: pm.Censored("y", pm.Normal.dist(mean), lower=0, upper=None, observed=y),
        lambda mean, y: pm.Truncated("y", pm.Laplace.dist(mean, 1), lower=-1, observed=y),
        lambda mean, y: pm.NormalMixture("y", [0.5, 0.5], pt.stack([mean, -mean], -1), 1, observed=y),
        lambda mean, y: pm.ExGaussian("y", mean, 1, nu=1, observed=y),
        lambda mean, y: pm.CustomDist("y", mean, dist=lambda mu, size: pm.Normal.dist(mu, size=size), observed=y),
    ],
)
def test_a_column_of_data_against_a_row_of_means(likelihood):
    def build(y):
        with pm.Model() as model:
            likelihood(pt.exp(pm.Normal("m") * pm.Data("x", X[:, 0])), y)
        return model

    counts = np.arange(30) % 3
    with pytest.raises(ValueError, match=r"\(30, 1\).*\(30, 30\).*broadcast"):
        sweep(build(counts[:, None]), GRID)
    assert space(build(counts)).observations.count == 30


def panel(units):
    with pm.Model(coords={"unit": list("abcd")[:units], "time": [2001, 2002, 2003]}) as model:
        pm.Normal("y", pm.Normal("m"), observed=Y[: 3 * units].reshape(-1, 3), dims=("unit", "time"))
    return model


def test_labelled_groups_are_aligned():
    names = np.repeat(list("abc"), 3)
    array = xr.DataArray(names.reshape(3, 3), {"unit": list("abc"), "time": [2001, 2002, 2003]})
    frame = pd.DataFrame(names.reshape(3, 3), index=list("abc"))
    labelled = (array.T, array[::-1], array.T.to_pandas(), array.T.to_series(), frame[::-1], frame)
    for groups in (names, names[:, None], array.to_numpy(), *labelled):
        observations = space(panel(3), groups).observations
        assert list(np.array(observations.labels)[observations.group_of]) == list(names)
    with pytest.raises(ValueError, match="groups has the dimensions"):
        space(panel(3), frame.T)


@pytest.mark.parametrize("shape", [(3, 4), (2, 6), (2, 2, 3)])
def test_misshaped_groups_are_refused(shape):
    with pytest.raises(ValueError, match=r"groups has shape.*y: \(4, 3\)"):
        space(panel(4), np.arange(12).reshape(shape))


@pytest.mark.parametrize(
    "groups",
    [
        ["a", "b", np.nan] * 4,
        np.array(["a", "b", np.nan] * 4),
        ["a", "b", pd.NaT] * 4,
        pd.Series(["a", "b", pd.NA] * 4, dtype="string"),
        pd.Categorical(["a", "b", None] * 4),
        pd.to_datetime(["2001", "2002", None] * 4),
        np.ma.masked_equal([1, 2, 0] * 4, 0),
    ],
)
def test_missing_labels_are_refused(groups):
    with pytest.raises(ValueError, match=r"no label for y\[a, 2003\]"):
        space(panel(4), groups)


@pytest.mark.parametrize(("count", "rows"), [(10_001, 30), (5001, 10_000)])
def test_too_many_candidates_are_refused_before_they_are_built(count, rows):
    calls = []

    def build(scale):
        calls.append(scale)
        assert len(calls) < 5
        return regression(*regression_data(rows), scale)

    with pytest.raises(ValueError, match="limits for sampled"):
        sweep(build, {"scale": np.linspace(1, 2, count)})


def test_an_ordinary_model_has_no_such_notes():
    result = sweep(regression(*regression_data(200)), {"beta.sigma": [1, 2]}, criterion="waicr")
    assert not noted(result, "depend") and not noted(result, "integrate")


@pytest.mark.parametrize(("series", "order"), [(1, "time"), (3, "time"), (3, "series")])
def test_a_moving_average_is_found_however_a_panel_is_sorted(series, order):
    y = pd.DataFrame(np.random.default_rng(0).normal(size=(60, series)))
    times = np.indices(y.shape)[0]

    def flat(table):
        return np.ravel(table, "C" if order == "time" else "F")

    for lag in (2, 3):
        average = y.rolling(4, 1).mean().shift(lag).fillna(0)
        found = lags.made_from_near_lags(flat(average)[:, None], flat(y), flat(times), flat(times) - 2, 3)
        assert (found is not None) == (lag < 3)


def test_only_a_standard_variable_that_is_always_scaled_is_an_offset():
    with pm.Model() as model:
        scale = pm.HalfNormal("m")
        offset, also_unscaled = pm.Normal("offset", shape=30), pm.Normal("also_unscaled", shape=30)
        wide = pm.Normal("wide", sigma=2, shape=30)
        others = pm.HalfNormal("s") * also_unscaled + also_unscaled + pm.HalfNormal("t") * wide
        pm.Normal("y", scale * offset + others, observed=Y)
    assert offsets(space(model).candidates[0].variant.terms) == {"offset": ["m"]}


def test_the_mean_of_data_with_a_random_covariance_is_no_offset():
    with pm.Model() as model:
        effects = pm.HalfNormal("m") * pm.Normal("z", shape=30)
        covariance = pm.HalfNormal("noise") * np.eye(30) + 0.3
        pm.MvNormal("y", mu=X @ pm.Normal("beta", shape=3), cov=covariance, observed=Y)
        pm.Normal("other", effects, observed=-Y)
    assert offsets(space(model).candidates[0].variant.terms) == {"z": ["m"]}
