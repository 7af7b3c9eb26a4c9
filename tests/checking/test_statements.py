"""Each sentence of a check is true: on weak priors, shares, the user's fit, and what was not varied."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from support import FULL, as_fit, quietly

import pymc_priorcv as pcv
from benchmarks import analyses, statements
from pymc_priorcv.checking.evidence import least_log_bayes_factor
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.space import Space

NOISE = np.tile([-1.0, 1.0], 12)


def check(*args, **options):
    return quietly(pcv.check_priors, *args, **FULL | {"method": "auto"} | options)


def weak(found, quantity):
    return found.estimates.set_index(["scenario", "quantity"]).loc["all weak", quantity]


def mean_of(prior, y=NOISE + 0.3):
    with pm.Model() as model:
        pm.Normal("y", prior(), 1, observed=y)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "seed", "start"),
    [(analyses.Sample, 25, "from a fit"), (analyses.Studies, 1, "from a fit"), (analyses.Survival, 38, "alone")],
)
def test_generated_checks(kind, seed, start):
    is_answered, false, _ = statements.trial(kind, seed, start)
    assert is_answered and not false


def test_reweighting_does_not_widen_a_hierarchy_beyond_its_draws(no_sampling):
    rng = np.random.default_rng(11)
    studies = analyses.Studies(rng)
    studies.priors = {
        "b": analyses.Prior("Normal", {"mu": 0, "sigma": 1}),
        "s": analyses.Prior("HalfNormal", {"sigma": 0.2}),
    }
    model, fit = studies.model(), as_fit(**studies.draws(rng))
    assert np.isnan(weak(check(model, fit, method="reweight", max_fits=0), "s")["upper"])
    _, masses = studies.posterior(analyses.rebuilt(studies.priors, "b.sigma = 16, s.sigma = 3.2"))
    exact = np.interp(0.975, masses["s"].cumsum(), studies.edges["s"][1:])
    assert weak(check(model, fit), "s")["upper"] == pytest.approx(exact, rel=0.03)


def test_a_link_that_is_applied_by_group_needs_no_sampling(no_sampling):
    counts = analyses.Counts(np.random.default_rng(9))
    found = quietly(pcv.select_prior, counts.model(), {"b.sigma": pcv.times([1])}, method="integrate").estimates
    masses = counts.posterior(counts.priors)[1]
    exact = [masses[name] @ counts.points[name] for name in found["quantity"]]
    np.testing.assert_allclose(found["mean"], exact, atol=0.01)


def test_both_bounds_of_a_uniform_are_moved():
    ends = weak(check(mean_of(lambda: pm.Uniform("mu", 0.2, 0.45))), "mu")[["lower", "upper"]]
    assert ends.tolist() == pytest.approx(stats.norm.interval(0.95, 0.3, 24**-0.5), abs=0.01)


def test_a_prior_that_loses_its_bound_is_widened_too():
    assert weak(check(mean_of(lambda: pm.HalfNormal("mu", 0.3), NOISE - 0.5)), "mu")["mean"] == pytest.approx(
        -0.5, abs=0.01
    )


def test_a_tabulated_prior_is_named_and_has_its_share():
    points = np.linspace(-1, 2, 601)
    found = check(mean_of(lambda: pm.Interpolated("mu", points, stats.norm.pdf(points, 0.5, 0.15))))
    row = found.conclusions.loc["mu"]
    assert row["prior_share"] == pytest.approx(0.15**-2 / (24 + 0.15**-2), abs=0.03)
    assert row[["prior_lower", "prior_upper"]].tolist() == pytest.approx(stats.norm.interval(0.95, 0.5, 0.15), abs=0.01)
    assert "cannot be weakened: mu" in str(found) and "cannot be weakened: mu" in found.report()


def test_the_priors_interval_is_withheld_only_where_it_rests_on_an_improper_prior():
    with pm.Model() as model:
        effects = pm.Normal("effect", 0, pm.HalfNormal("spread", 2), shape=2)
        pm.Normal("y", pm.Flat("level") + effects[np.arange(24) // 12], 1, observed=NOISE)
    ends = check(model, quantities=["level", "spread", "effect"]).conclusions["prior_upper"]
    assert np.isnan(ends["level"]) and ends["spread"] == pytest.approx(stats.halfnorm.ppf(0.975, 0, 2), rel=0.1)
    assert ends["effect[0]"] == pytest.approx(2 * 2.18, rel=0.2)


def test_a_prior_that_outweighs_the_data_has_a_finite_worth_and_no_share_is_comfort():
    found = check(mean_of(lambda: pm.Normal("mu", 0, 0.02)))
    assert 1500 < found.conclusions["worth"].item() < 2600
    slight = check(mean_of(lambda: pm.Normal("mu", 0, 10)))
    assert slight.conclusions["prior_share"].item() < 0.01 and "of its precision" not in str(slight) + slight.report()


def test_an_entry_that_reaches_no_data_is_no_conclusion():
    with pm.Model() as model:
        logits = pt.set_subtensor(pm.Normal("raw", 0, 5, shape=3)[0], 0)
        pm.Categorical("y", logit_p=logits, observed=np.repeat([0, 1, 2], [150, 60, 40]))
    found = check(model)
    assert list(found.conclusions.index) == ["raw[1]", "raw[2]"] and found.table["finding"].item() == "harmless"


def test_one_number_is_never_pinned_at_its_centre():
    """Only one row informs it, so any narrower scale predicts that row far better."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("rare", 0, 1000) * (np.arange(24) == 0), 1, observed=NOISE / 10)
    assert check(model).table["finding"].item() == "harmless"


def test_every_hyperparameter_is_varied_or_listed():
    with pm.Model() as model:
        mean = pm.StudentT("a", nu=3, mu=0, sigma=5) + pm.Beta("p", 2, 2)
        pm.Normal("y", mean, pm.Gamma("noise", 2, 1), observed=NOISE)
    found = check(model, max_fits=0)
    assert set(found.table.index) == {"a.sigma", "p.nu", "noise.sigma"}
    assert set(found.untested) == {"a.nu", "a.mu", "p.mu", "noise.mu"}


@pytest.mark.parametrize("prior", [lambda: pm.Normal("mu", 0, 0.01), lambda: pm.Uniform("mu", -1, 0.5)])
def test_a_gross_conflict_is_named_from_the_draws_alone(prior, no_sampling):
    model, rng = mean_of(prior, NOISE + 3), np.random.default_rng(0)
    if model["mu"].owner.op.name == "normal":
        draws = rng.normal(72 / 10024, 10024**-0.5, 4000)
    else:
        draws = stats.truncnorm.rvs(-np.inf, -2.5 * 24**0.5, 3, 24**-0.5, 4000, random_state=rng)
    assert check(model, as_fit(mu=draws), max_fits=0).table["finding"].item() == "conflict"


def test_the_bound_on_the_evidence_is_a_bound():
    narrow, wide = Space(
        Source(mean_of(lambda: pm.Normal("mu"), NOISE + 3)), [{"mu.sigma": x} for x in (0.1, 3)]
    ).candidates
    draws = np.random.default_rng(0).normal(72 / 124, 124**-0.5, (1000, 1))
    exact = np.diff(stats.norm.logpdf(3, 0, np.hypot([0.1, 3], 24**-0.5))).item()
    assert exact - 1.5 < least_log_bayes_factor(narrow, wide, draws) < exact


@pytest.mark.slow
def test_a_fit_that_missed_a_mode_is_named_with_both_figures_and_no_row_rests_on_it():
    x, rng = np.tile([1.0, 1.0, -1.0, -1.0], 6), np.random.default_rng(0)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("root", 0.5, 2) ** 2 + pm.Normal("b", 0, 1) * x, 1, observed=NOISE + 9)
    fit = as_fit(root=rng.normal(3, 1 / 6 / 24**0.5, 4000), b=rng.normal(0, 0.2, 4000))
    exact = 3 * np.tanh(0.5 * 3 / 4)
    with pytest.warns(pcv.PriorSelectionWarning, match=r"gives root a mean of 3 .*finds a mean of 1\.0[6-9]"):
        found = pcv.check_priors(model, fit, ["root"], random_seed=1, cores=1, progressbar=False)
    rows = found.estimates[found.estimates["scenario"].str.contains(r"^current|^b\.")]
    np.testing.assert_allclose(rows["mean"].dropna(), exact, atol=0.05)
    assert str(found).startswith("Warning:") and "Your fit misses" in found.report()


def test_a_variable_that_underflows_is_still_positive():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.001, 0.001) + 1, observed=[1, 0, 1, 0])
    assert check(model).estimates["p_positive"].dropna().min() == 1
