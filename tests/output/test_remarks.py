"""The verdict says what was scored, wherever that is not each observation of one likelihood."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_priorcv as pcv
from pymc_priorcv.model.density.contents import Contents
from pymc_priorcv.model.density.splitting import Split
from pymc_priorcv.model.density.terms import build_terms
from pymc_priorcv.model.graph.program import building

pytestmark = pytest.mark.filterwarnings("ignore::pymc_priorcv.PriorSelectionWarning")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 4)), RNG.normal(size=8)
N, K = np.array([5, 40, 3, 1, 9, 9, 2, 7]), np.array([2, 18, 0, 1, 4, 5, 1, 3])
COUNTS = np.transpose([K, N - K])
WEIGHTS = np.array([1, 2, 12, 1, 1, 3, 2, 1])
FIRST, SECOND = np.array([0, 1, 2, 0, 1]), np.array([1, 2, 3, 3, 3])
GRID = {"m.sigma": [0.3, 3]}


def select(model, **options):
    return pcv.select_prior(model, GRID, progressbar=False, random_seed=1, **options)


def contents(add, scored="y"):
    """Those of a model with a location m, a scale s, coefficients b, and what ``add`` makes of them."""
    with pm.Model(check_bounds=False) as model:
        add(pm.Normal("m"), pm.HalfNormal("s"), pm.Normal("b", shape=4))
    with building():
        return Contents(build_terms(model, {}, [scored], Split.NONE), ())


def binomial_logp(k, n, logit):
    return pm.logp(pm.Binomial.dist(n, logit_p=logit), k)


TRIALS = {
    "Binomial": (40, lambda m, s, b: pm.Binomial("y", pm.Data("n", N), logit_p=m, observed=K)),
    "BetaBinomial": (40, lambda m, s, b: pm.BetaBinomial("y", n=N, alpha=s, beta=2, observed=K)),
    "Multinomial": (40, lambda m, s, b: pm.Multinomial("y", N, pm.math.softmax(b[:2]), observed=COUNTS)),
    "DirichletMultinomial": (40, lambda m, s, b: pm.DirichletMultinomial("y", N, pt.exp(b[:2]), observed=COUNTS)),
    "zero-inflated": (40, lambda m, s, b: pm.ZeroInflatedBinomial("y", 0.8, N, pm.math.sigmoid(m), observed=K)),
    "truncated": (40, lambda m, s, b: pm.Truncated("y", pm.Binomial.dist(N, logit_p=m), upper=30, observed=K)),
    "CustomDist": (40, lambda m, s, b: pm.CustomDist("y", N, m, logp=binomial_logp, observed=K)),
    "Potential": (40, lambda m, s, b: pm.Potential("y", binomial_logp(K, N, m))),
    "one trial": (1, lambda m, s, b: pm.Binomial("y", 1, logit_p=m, observed=K > 2)),
    "NegativeBinomial": (1, lambda m, s, b: pm.NegativeBinomial("y", n=5, p=pm.math.sigmoid(m), observed=K)),
}


@pytest.mark.parametrize("case", TRIALS)
def test_rows_of_trials_are_found(case):
    most, add = TRIALS[case]
    found = contents(add)
    assert found.most_trials("y") == most
    assert found.weights("y") is None


def custom(logp):
    return lambda m, s, b: pm.CustomDist("y", m, s, logp=logp, observed=Y)


def normal_logp(y, m, s):
    return pm.logp(pm.Normal.dist(m, s), y)


WEIGHTED = {
    "before": (WEIGHTS, custom(lambda y, m, s: WEIGHTS * normal_logp(y, m, s))),
    "one for all": (3, custom(lambda y, m, s: normal_logp(y, m, s) * 3)),
    "written out": (WEIGHTS, custom(lambda y, m, s: -WEIGHTS * (((y - m) / s) ** 2 / 2 + pt.log(s)))),
    "Potential": (WEIGHTS, lambda m, s, b: pm.Potential("y", pm.Data("w", WEIGHTS) * normal_logp(Y, m, s))),
    "ones": (None, custom(lambda y, m, s: np.ones(8) * normal_logp(y, m, s))),
    "none": (None, custom(normal_logp)),
    "none, written out": (None, custom(lambda y, m, s: -0.5 * (y - m) ** 2)),
    "Poisson, written out": (None, lambda m, s, b: pm.Potential("y", K * m - pt.exp(m))),
    "known errors": (None, lambda m, s, b: pm.Normal("y", m, WEIGHTS, observed=Y)),
}


@pytest.mark.parametrize("case", WEIGHTED)
def test_weights_are_found(case):
    weights, add = WEIGHTED[case]
    found = contents(add).weights("y")
    assert found is None if weights is None else np.all(found == weights)


@pytest.mark.slow
def test_every_form_of_the_verdict_says_what_was_scored(tmp_path, no_sampling):
    with pm.Model() as model:
        m = pm.Normal("m")
        pm.Binomial("<b>cells", N, logit_p=m, observed=K)
        pm.Normal("lift", m, observed=Y[:3])
        pm.Normal("aside", m, observed=Y[3:])
        pm.Potential("survey", normal_logp(Y[:2], m, 1))
    names = ["<b>cells", "lift"]
    result, check = select(model, var_names=names), pcv.check_priors(model, var_names=names, progressbar=False)
    result.save(tmp_path / "result.nc")
    loaded = pcv.load(tmp_path / "result.nc")

    facts = ["up to 40 trials", "(8 observations)", "(3 observations)", "in the fit, but not scored", "counts as prior"]
    pages = [shown._repr_html_() for shown in (result, loaded, check)]
    for text in [*map(str, (result, loaded, check, check["m.sigma"])), *pages, result.report(), loaded.report()]:
        assert all(part in text for part in [*facts, "aside", "survey"]), text
    assert all(text.count("var_names=") == 3 for text in (str(result), str(check)))
    assert not any("<b>" in page for page in pages)


def test_an_ordinary_model_and_a_grouped_one_get_no_line(no_sampling):
    with pm.Model() as plain:
        pm.Normal("y", pm.Normal("m"), observed=Y)
    with pm.Model() as cells:
        pm.Binomial("y", N, logit_p=pm.Normal("m"), observed=K)
    for result in (select(plain), select(cells, groups=np.arange(8) // 2, criterion="waicr")):
        assert not any(heading in str(result) for heading in ("Unit:", "Pooled:", "Unscored:"))


@pytest.mark.slow
def test_the_weights_of_a_bambi_model():
    bmb = pytest.importorskip("bambi")
    model = bmb.Model("weighted(y, w) ~ x", pd.DataFrame({"y": Y, "w": WEIGHTS, "x": X[:, 0]}))
    result = pcv.select_prior(model, {"x.sigma": [1, 3]}, criterion="waicr")
    assert "a row with a weight (1 to 12)" in str(result)
