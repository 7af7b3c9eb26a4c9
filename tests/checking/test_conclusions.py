"""What a check says of each conclusion, against the closed form of a normal mean. Then its report and its file."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.optimize import brentq
from support import DATA, quietly, sweep

import pymc_priorcv as pcv

Y = np.linspace(-1, 1, 36) + 0.37
LABEL = "<script>$a_|*b*"
SCENARIOS = {"<b>sceptical": {"effect.sigma": 0.05}, "hopeful": {"effect.mu": 1}}


def trial():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", 0, 0.2), 1, observed=Y)
    return model


def posterior(scale=0.2, centre=0):
    precision = len(Y) + scale**-2
    return stats.norm((Y.sum() + centre / scale**2) / precision, precision**-0.5)


def check(**options):
    return quietly(pcv.check_priors, trial(), method="auto", **options)


def labelled():
    quantities = {"effect": "effect", LABEL: lambda draws: np.exp(draws["effect"])}
    return check(quantities=quantities, null={LABEL: 1}, scenarios=SCENARIOS)


@pytest.fixture(scope="module")
def found():
    return labelled()


def test_share_worth_and_tipping_point(found):
    row = found.conclusions.loc["effect"]
    assert row[["mean", "lower", "upper"]].tolist() == pytest.approx(posterior().ppf([0.5, 0.025, 0.975]), abs=2e-3)
    assert row["prior_share"] == pytest.approx(25 / 61, abs=0.005) and row["worth"] == pytest.approx(25, rel=0.02)
    tipping = brentq(lambda scale: posterior(scale).ppf(0.025), 0.1, 10)
    assert list(found.conclusions["tipping_key"]) == ["effect.sigma"] * 2
    np.testing.assert_allclose(found.conclusions["tipping_value"], tipping, rtol=0.05)


def test_the_summary_says_which_way_it_tips_and_which_scenario_flips_it(found):
    tipping = brentq(lambda scale: posterior(scale).ppf(0.025), 0.1, 10)
    assert found.conclusions["tipping_key"].all()
    said = re.search(r"once effect.sigma rises to (\S+) \(it is 0.2\)", str(found))
    assert float(said[1]) == pytest.approx(tipping, rel=0.05)
    assert "so the interval lies above 1" in str(found) and "Under the scenario hopeful" in found.report()
    assert "pass null=1" in str(check(quantities={"ratio": lambda draws: np.exp(draws["effect"])}))


def test_no_tipping_point_is_made_up():
    row = check(null=-5).conclusions.loc["effect"]
    assert row["tipping_key"] == "" and np.isnan(row["tipping_value"]) and row["searched"] == 100


def test_scenarios_and_the_mass_above_null(found):
    exact = {"current": posterior(), "<b>sceptical": posterior(0.05), "hopeful": posterior(centre=1)}
    for label in ("effect", LABEL):
        rows = found.estimates[found.estimates["quantity"] == label].set_index("scenario")
        np.testing.assert_allclose(rows.loc[list(exact), "p_above"], [own.sf(0) for own in exact.values()], atol=0.005)
    swept = sweep(trial(), {"effect.sigma": [0.2, 1]}, method="auto", null=0.3).estimates
    np.testing.assert_allclose(swept["p_above"], [posterior(scale).sf(0.3) for scale in (0.2, 1)], atol=0.005)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"null": {"efect": 1}}, "efect.*effect"),
        ({"null": np.nan}, "null"),
        ({"scenarios": {"wide": {"effect.scale": 1}}}, "effect.scale.*effect.sigma"),
        ({"scenarios": {"effect.sigma": 1}}, "scenarios must be"),
        ({"scenarios": {"all weak": {"effect.sigma": 1}}}, "another name"),
    ],
)
def test_a_wrong_label_or_key_lists_the_right_ones(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check(**options)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_page_fetches_nothing_and_labels_stay_text(found, tmp_path):
    markdown = found.report(tmp_path / "appendix.html")
    page = Page((tmp_path / "appendix.html").read_text("utf-8"))
    assert len(page.sources) == 5 and all(source.startswith("data:") for source in page.sources)
    assert page.tags.isdisjoint({"script", "b"}) and LABEL in page.text and "<b>sceptical" in page.text
    assert "<script>" not in markdown.replace("\\<", "") and "random_seed=1" in page.text
    assert f"pymc {pm.__version__}" in page.text
    found.report(tmp_path / "appendix.md")
    assert (tmp_path / "appendix.md").read_text("utf-8") == markdown


def test_the_plots_show_the_numbers(found):
    forest, along = found.plot_scenarios("effect"), found.plot_tipping("effect")
    assert {"current", "all weak", "hopeful"} <= {label.get_text() for label in forest.get_yticklabels()}
    tipping = found.conclusions.loc["effect", "tipping_value"]
    assert any(np.allclose(line.get_xdata(), tipping) for line in along.lines)
    for panel in found.plot_scenarios():
        panel.figure.canvas.draw()


def test_a_saved_check_is_whole(found, tmp_path):
    found.save(tmp_path / "check.nc")
    loaded = pcv.load(tmp_path / "check.nc")
    for name in ("table", "conclusions", "estimates"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(found, name), check_exact=True)
    assert (str(loaded), loaded.report(), loaded.notes) == (str(found), found.report(), found.notes)
    pd.testing.assert_frame_equal(loaded["effect.sigma"].table, found["effect.sigma"].table)


def test_a_check_of_format_1_opens():
    """It was saved from ``labelled()``."""
    loaded = pcv.load(DATA / "check1.nc")
    assert loaded.conclusions.loc["effect", "worth"] == pytest.approx(25, rel=0.02)
    assert "hopeful" in loaded.report() and loaded["effect.sigma"].estimates["p_above"].notna().all()
