"""Claims, tipping points along any key, and the evidence of scenarios, against the closed form of a normal mean."""

import pickle
import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.optimize import brentq
from scipy.special import softmax
from support import FULL, as_fit, quietly, sweep

import pymc_priorcv as pcv

ERROR, CUT = 0.25, -0.1
BENEFIT = {"benefit": lambda draws: draws["effect"] < CUT}


def trial(estimate=-0.55, prior=lambda: pm.Normal("effect", 0, 0.8)):
    with pm.Model() as model:
        pm.Normal("y", prior(), 2 * ERROR, observed=estimate + np.array([-0.1, 0.1, -0.2, 0.2]))
    return model


def posterior(centre=0, scale=0.8, estimate=-0.55):
    precision = np.asarray(scale) ** -2.0 + ERROR**-2
    return stats.norm((centre / np.square(scale) + estimate / ERROR**2) / precision, precision**-0.5)


def check(model, idata=None, **options):
    return quietly(pcv.check_priors, model, idata, **FULL | {"method": "auto"} | options)


@pytest.fixture(scope="module")
def close():
    """The claim holds at 0.954, and halving the scale takes it to 0.92."""
    return check(trial(), claims=BENEFIT, threshold=0.935)


def test_a_claim_and_its_range(close):
    row = close.claims.loc["benefit"]
    exact = [posterior(scale=scale).cdf(CUT) for scale in (0.8, 0.4, 12.8)]
    assert row[["probability", "lowest", "highest"]].tolist() == pytest.approx(exact, abs=0.002)
    assert row["holds"] and not row["robust"] and row["threshold"] == 0.935
    assert close.conclusions.loc["benefit", ["lower", "upper", "prior_share"]].isna().all()


def test_a_prior_that_flips_a_claim_is_not_harmless_however_little_it_moves(close):
    row = close.table.loc["effect.sigma"]
    assert row["shift"] < 0.5 and row["finding"] == "sensitive"
    said = re.search(r"makes benefit fail: its probability goes from (\S+) to (\S+)", row["advice"]).groups()
    assert list(map(float, said)) == pytest.approx([posterior(scale=x).cdf(CUT) for x in (0.8, 0.4)], abs=0.002)


def test_summary_table_plot_and_report_give_one_tipping_point():
    found = check(trial(), claims=BENEFIT, threshold=0.935)
    [said] = re.findall(r"It would fail once effect.sigma falls to (\S+) \(it is 0.8\)", str(found))
    exact = brentq(lambda scale: posterior(scale=scale).cdf(CUT) - 0.935, 0.1, 0.8)
    assert float(said) == pytest.approx(exact, rel=0.04)
    assert float(said) == pytest.approx(found.claims.loc["benefit", "tipping_value"], abs=0.005)
    assert f"effect.sigma falls to {said} " in found.report()
    assert f"tipping point, {said}" in [line.get_label() for line in found.plot_tipping().lines]


def test_a_centre_tips_and_is_untested_until_it_is_asked_for(tmp_path):
    found = check(trial(), claims=BENEFIT, threshold=0.935)
    assert "effect.mu" in found.untested and "Not varied: effect.mu" in found.report()
    found.save(tmp_path / "before.nc")
    points = found.tipping("effect.mu")
    assert points["benefit"] == pytest.approx(brentq(lambda x: posterior(x).cdf(CUT) - 0.935, 0, 9), abs=0.03)
    assert points["effect"] == pytest.approx(brentq(lambda x: posterior(x).ppf(0.975), 0, 9), abs=0.03)
    assert "effect.mu" not in found.untested and found.claims["tipping_key"].item() == "effect.sigma"
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(found)).tipping("effect.mu"), points)
    with pytest.raises(ValueError, match="before saving"):
        pcv.load(tmp_path / "before.nc").tipping("effect.mu")
    with pytest.raises(ValueError, match=r"effect\.mu"):
        found.tipping("effect.nu")


def test_the_centre_of_a_proportion():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 4, 6), observed=np.arange(30) < 17)
    found = check(model, claims={"over 0.35": lambda draws: draws["p"] > 0.35})
    exact = brentq(lambda mean: stats.beta.sf(0.35, 17 + 10 * mean, 23 - 10 * mean) - 0.95, 0.01, 0.4)
    assert found.tipping("p.mu")["over 0.35"] == pytest.approx(exact, abs=0.01)


def test_a_prior_that_only_moves_an_estimate_says_that_the_claim_holds():
    found = check(trial(-1.1, lambda: pm.Normal("effect", 0, 0.7)), claims=BENEFIT)
    assert found.claims["robust"].item() and "It holds under all of them" in str(found)
    before, after = (posterior(0, scale, -1.1).mean() for scale in (0.7, 0.35))
    said = re.search(r"moves an estimate.*from (\S+) to (\S+) .*The claim holds", found.table["advice"].item())
    assert list(map(float, said.groups())) == pytest.approx([before, after], abs=0.01)


def test_a_claim_on_its_threshold_is_called_that():
    model = trial(prior=lambda: pm.Normal("effect", 0, 20))
    found = check(model, claims=BENEFIT, threshold=posterior(scale=20).cdf(CUT) - 0.001)
    assert "benefit sits on its threshold" in str(found) and found.claims["robust"].isna().item()


def test_an_interval_that_passes_over_its_null_value_tips_at_the_first_crossing():
    found = check(trial(2, lambda: pm.Normal("effect", -2, 0.18)))
    exact = brentq(lambda scale: posterior(-2, scale, 2).ppf(0.975), 0.18, 0.25)
    assert posterior(-2, 0.36, 2).ppf(0.025) > 0
    assert found.conclusions["tipping_value"].item() == pytest.approx(exact, rel=0.01)


def test_the_weight_of_a_borrowed_prior():
    centres, scales = np.array([-0.6, 0]), np.array([0.12, 1])

    def probability(w):
        weights = softmax(np.log([w, 1 - w]) + stats.norm.logpdf(-0.35, centres, np.hypot(scales, ERROR)))
        return weights @ posterior(centres, scales, -0.35).cdf(CUT)

    found = check(trial(-0.35, lambda: pm.NormalMixture("effect", [0.7, 0.3], centres, scales)), claims=BENEFIT)
    assert found.claims["probability"].item() == pytest.approx(probability(0.7), abs=0.003)
    assert found.table.loc["effect.w", "finding"] == "sensitive"
    exact = brentq(lambda w: probability(w) - 0.95, 0.01, 0.99)
    assert found.tipping("effect.w")["benefit"] == pytest.approx(exact, abs=0.02)


def test_the_evidence_of_scenarios():
    asked = {"hopeful": (-0.5, 0.3), "absurd": (1, 0.1), "vague": (0, 500), "wide and far": (60, 10)}
    scenarios = {name: {"effect.mu": centre, "effect.sigma": scale} for name, (centre, scale) in asked.items()}
    found = check(trial(), claims=BENEFIT, threshold=0.8, scenarios=scenarios)
    centres, scales = np.transpose([*asked.values(), (0, 0.8)])
    evidence = stats.norm.logpdf(-0.55, centres, np.hypot(scales, ERROR))
    table = found.scenarios.loc[list(asked)]
    np.testing.assert_allclose(table["log_bayes_factor"], evidence[:-1] - evidence[-1], atol=0.01)
    assert table["conflict"].tolist() == [False, True, False, True]
    assert found.claims["robust"].item() and str(found).count("The data contradict this prior") == 2


def test_a_potential_leaves_the_evidence_of_its_variable_unknown():
    with trial() as model:
        pm.Potential("expert", -(model["effect"] ** 2))
    found = check(model)
    assert found.scenarios["log_bayes_factor"].drop("current").isna().all()
    assert found.conclusions[["prior_share", "prior_lower"]].isna().all(axis=None)


def test_a_true_or_false_quantity_is_a_claim_everywhere():
    found = check(trial(), quantities=BENEFIT)
    assert found.claims["threshold"].item() == 0.95 and "interval" not in str(found).partition("\n")[0]
    swept = sweep(trial(), {"effect.sigma": [0.4, 0.8]}, method="auto", quantities=BENEFIT).estimates
    assert swept["lower"].isna().all()
    np.testing.assert_allclose(swept["mean"], posterior(scale=np.array([0.4, 0.8])).cdf(CUT), atol=0.002)


def test_every_entry_point_takes_the_mass_of_its_intervals():
    exact, options = posterior().interval(0.8), {"ci_prob": 0.8, "method": "auto"}
    found = check(trial(), **options)
    assert found.conclusions[["lower", "upper"]].iloc[0].tolist() == pytest.approx(exact, abs=0.002)
    assert "80% interval" in str(found) and "95% interval" not in found.report()
    swept = sweep(trial(), {"effect.sigma": [0.8]}, **options).estimates
    assert swept[["lower", "upper"]].iloc[0].tolist() == pytest.approx(exact, abs=0.002)
    moves = quietly(pcv.cross_validate, trial(), **options).influence
    np.testing.assert_allclose(moves["upper"] - moves["lower"], 2 * stats.norm.ppf(0.9) * moves["sd"], rtol=0.05)


def test_a_ratio_gets_a_log_axis():
    found = check(trial(), quantities={"ratio": lambda draws: np.exp(draws["effect"])}, null=1)
    assert found.plot_scenarios().get_xscale() == found.plot_tipping().get_yscale() == "log"


def test_a_claim_from_a_fit(no_sampling):
    fit = as_fit(effect=posterior().rvs(4000, random_state=0))
    row = check(trial(), fit, claims=BENEFIT, threshold=0.935, method="reweight", max_fits=0).claims.loc["benefit"]
    assert row["probability"] == pytest.approx(posterior().cdf(CUT), abs=4 * row["mcse"]) and 0 < row["mcse"] < 0.005
    assert row["robust"] is not True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"claims": {"size": lambda draws: draws["effect"]}}, "true or false"),
        ({"claims": [BENEFIT["benefit"]]}, "claims must be"),
        ({"claims": {"effect": BENEFIT["benefit"]}}, "another"),
        ({"claims": BENEFIT, "threshold": 95}, "between 0 and 1"),
        ({"claims": BENEFIT, "threshold": {"benfit": 0.9}}, "benfit.*benefit"),
        ({"threshold": 0.9}, "Pass claims"),
        ({"ci_prob": 95}, "between 0 and 1"),
    ],
)
def test_bad_claims_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check(trial(), **options)
