"""The verdict, the plots, ArviZ's own functions, and saved results."""

from dataclasses import replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from support import DATA, QUICK, linear, regression, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.core import criteria
from pymc_priorcv.upstream import compat

X, Y = regression_data(200)


def quick(grid, scale=10):
    return sweep(regression(X, Y, scale), grid, criterion="waicr")


def labels(ax):
    ax.figure.canvas.draw()
    return ax.get_legend_handles_labels()[1]


def line(result, heading):
    return next(text for text in str(result).splitlines() if text.startswith(heading))


def test_the_verdict_states_the_exact_ranges(ridge):
    result, X, y, scales = ridge
    gaps = linear(X, y, scales)[0] - linear(X, y, scales)[0].min()
    low, high = (float(x) for x in line(result, "As good").split(" = ")[1].split(" (")[0].split(" to "))
    inside = (scales > 0.99 * low) & (scales < 1.01 * high)
    error = 5 * result.table["mcse"].to_numpy()
    assert (gaps - error)[inside].max() < 0.5 < (gaps + error)[~inside].min()
    assert "optimistic" in line(result, "Caution")
    assert "; free_energy does not aim at prediction" in line(result, "Caution")
    assert "waic" in line(result, "Criteria")


@pytest.mark.slow
def test_the_verdict_on_the_current_prior():
    X, y = regression_data()
    strong = y + X.sum(1)
    assert line(sweep(regression(X, strong, 2), {"beta.sigma": [1, 3]}), "Current").endswith("keep it")
    result = sweep(regression(X, strong, 0.02), {"beta.sigma": [0.03, 1, 3]})
    assert line(result, "Current").endswith("change it")
    assert "0.03" in line(result, "Avoid")


def test_edges_and_unreliable_neighbours_are_warned_of():
    with pytest.warns(pcv.PriorSelectionWarning, match="edge of the grid.*below 2 .say to 0.2"):
        pcv.select_prior(regression(X, Y, 0.4), {"beta.mu": [2, 3, 4.5]}, **QUICK)
    assert "next to an unreliable" in line(quick({"beta.sigma": [0.01, 0.4, 8]}), "Warning")
    assert "Warning" not in str(quick({"beta.sigma": [0.25, 0.35, 8]}))


def test_the_curve(ridge):
    result = ridge[0]
    ax = result.plot(["waic"])
    assert ax.get_xscale() == "log"
    assert {"best", "current prior", "waic", "± 2 Monte Carlo errors"} <= set(labels(ax))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), -result.table["elpd_diff"])
    own = plt.subplots(2)[1][1]
    assert quick({"beta.sigma": np.linspace(0.01, 2, 9)}).plot(ax=own) is own
    assert own.get_xscale() == "linear"
    assert "unreliable" in labels(own)
    assert own.get_ylim()[1] < 2


def test_heat_maps_profiles_and_dots():
    two = {"beta.sigma": [0.3, 0.5, 1], "beta.mu": [0, 0.1]}
    result = quick(two)
    np.testing.assert_allclose(result.plot().collections[0].get_array().ravel(), -result.table["elpd_diff"])
    with pm.Model() as model:
        pm.Normal("y", X @ pm.StudentT("beta", 4, sigma=2, shape=3), 1, observed=Y)
    axes = sweep(model, two | {"beta.nu": [3, 9]}, criterion="waicr").plot()
    assert [ax.get_xlabel() for ax in axes] == ["beta.sigma", "beta.mu", "beta.nu"]
    ax = quick({"beta": [pm.Normal.dist(0, 1), pm.Cauchy.dist(0, 2)]}).plot()
    assert "Cauchy(alpha=0, beta=2)" in [tick.get_text() for tick in ax.get_yticklabels()]


@pytest.mark.slow
def test_diagnostics_paths_and_pointwise(ridge):
    result, X, y, scales = ridge
    sizes, _, expansion = result.plot_diagnostics()
    assert "fitted here" in labels(sizes)
    assert "waicr reliable" in labels(expansion)
    exact = np.array([np.linalg.solve(X.T @ X + np.eye(3) / s**2, X.T @ y) for s in scales])
    np.testing.assert_allclose(result.plot_paths("beta").lines[0].get_ydata(), exact[:, 0], atol=5 * 0.2 / np.sqrt(600))
    ax = result.plot_pointwise("best", 0)
    assert sum(line.get_ydata().sum() for line in ax.lines[:2]) == pytest.approx(-result.table["elpd_diff"][0])
    with pytest.raises(ValueError, match="need draws"):
        quick({"beta.sigma": [1, 2]}).plot_paths()


def test_arviz_works_on_any_candidate(ridge):
    result = ridge[0]
    frame = result.compare()
    assert frame.index[0] == line(result, "Best").split("Best:")[1].split(" (")[0].strip()
    assert list(frame["rank"]) == sorted(frame["rank"])
    assert (frame["elpd_diff"] <= 0).all() if compat.ARVIZ_1 else (frame["elpd_diff"] >= 0).all()
    az.plot_compare(frame)
    az.plot_compare(quick({"beta.sigma": np.geomspace(0.2, 9, 1000)}).compare())
    fits = {"tight": result.idata(0), "good": result.idata(frame.index[1])}
    assert az.compare(fits).index[0] == "good"
    az.plot_khat(az.loo(fits["good"], pointwise=True))
    az.plot_forest(fits["tight"])
    assert list(az.summary(result.best_idata).index) == ["beta[0]", "beta[1]", "beta[2]"]


@pytest.mark.slow
def test_names_stay_text(tmp_path):
    name = r"<script>$\broken$ & _x"
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal(name, 0, 1, shape=3), 1, observed=Y)
    sweep(model, {f"{name}.sigma": [0.5, 1]}).save(tmp_path / "odd.nc")
    result = pcv.load(tmp_path / "odd.nc")
    assert "<script>" not in result._repr_html_()
    assert "&lt;script&gt;" in result._repr_html_()
    assert list(result.best) == [f"{name}.sigma"]
    for ax in (result.plot(), result.plot_paths(), result.plot_pointwise(0, 1), result.plot_diagnostics()[0]):
        ax.figure.canvas.draw()


def test_a_saved_result_is_whole(ridge, tmp_path):
    families = quick({"beta": [pm.Normal.dist(0, 1), pm.Cauchy.dist(0, 2)]})
    vectors = quick({"beta.sigma": [[1, 2, 3], 0.5]})
    for result in (families, vectors, ridge[0]):
        result.save(tmp_path / "result.nc")
        loaded = pcv.load(tmp_path / "result.nc")
        pd.testing.assert_frame_equal(loaded.table, result.table, check_exact=True)
        pd.testing.assert_frame_equal(loaded.compare(), result.compare(), check_exact=True)
        xr.testing.assert_equal(loaded.expansion, result.expansion)
        assert (str(loaded), loaded.notes) == (str(result), result.notes)
    assert loaded.best == result.best
    assert [path.name for path in tmp_path.iterdir()] == ["result.nc"]
    assert xr.load_dataset(tmp_path / "result.nc").attrs["format_version"] == 4
    with pytest.raises(ValueError, match="holds no model"):
        _ = loaded.best_idata


@pytest.mark.parametrize("stack", ["pymc5", "pymc6"])
def test_files_of_format_1_open(stack):
    """Each holds the sweep of regression_data() over these scales, saved on one stack."""
    result = pcv.load(DATA / f"format1-{stack}.nc")
    scales = [0.1, 0.3, 1.0, 3.0]
    exact = linear(*regression_data(), scales)[0]
    assert list(result.table["beta.sigma"]) == scales
    assert result.best == {"beta.sigma": scales[exact.argmin()]}
    assert (np.abs(result.table["elpd_diff"] + exact - exact.min()) <= 5 * result.table["mcse"]).all()
    assert "Best:" in str(result)
    az.plot_compare(result.compare())
    for plot in (result.plot, result.plot_diagnostics, result.plot_paths, result.plot_pointwise):
        np.ravel(plot())[0].figure.canvas.draw()


def test_bad_files(ridge, tmp_path, monkeypatch):
    path = tmp_path / "result.nc"
    ridge[0].save(path)
    whole, data = path.read_bytes(), xr.load_dataset(path)

    def interrupted(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.fsync", interrupted)
        ridge[0].save(path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [whole]

    for content in (whole[: len(whole) // 2], b"", b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged, or not a netCDF"):
            pcv.load(path)
    for other, message in (
        (xr.Dataset({"a": 1}), "not one written by"),
        (data.assign_attrs(format_version=99), "Upgrade"),
    ):
        other.to_netcdf(path, engine="h5netcdf")
        with pytest.raises(ValueError, match=message):
            pcv.load(path)


def test_a_file_saved_again_after_a_failed_load_is_read_afresh(tmp_path):
    path = tmp_path / "result.nc"
    path.write_bytes(b"damaged")
    # A notebook keeps the last error, and whatever its traceback holds.
    with pytest.raises(ValueError) as kept:
        pcv.load(path)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 1), 1, observed=[0.3, 1.2, 0.8])
    for scales in ([1, 2], [1, 2, 3]):
        result = pcv.select_prior(model, {"mu.sigma": scales}, criterion="waicr")
        result.save(path)
        assert len(pcv.load(path).table) == len(result.table)
    assert "damaged" in str(kept.value)


@pytest.mark.parametrize("scales", [[2, 4, 8], [0.02, 10, 100, 1000]])
def test_no_advice_to_extend_a_flat_curve(scales):
    result = sweep(regression(X, 30 * X.sum(1) + Y if scales[0] < 1 else Y), {"beta.sigma": scales}, criterion="waicr")
    assert "extend" not in str(result)
    assert ("the prior does not matter for prediction" in str(result)) == (scales[0] > 1)


def edited(ridge, unreliable=(), gains=None):
    """The sweep, with some rows made unreliable and given other scores."""
    data = ridge[0]._view.data.copy(deep=True)
    data["reliable"][list(unreliable)] = False
    if gains is not None:
        data["elpd_diff"][list(unreliable)] = gains
    return pcv.PriorSelection(data, [])


def test_no_winner_by_elimination(ridge):
    best = ridge[0]._view.best
    others = [row for row in range(25) if row != best]
    for result, counts in (
        (edited(ridge, [0, 24], [-9, 3]), "2 of 25 candidates could not be judged, and 1 of them scored better"),
        (edited(ridge, [24], [np.nan]), "1 of 25 candidates could not be judged."),
        (edited(ridge, others), "24 of 25 candidates could not be judged."),
    ):
        assert counts in str(result)
        assert not any(text in str(result) for text in ("Best", "keep it", "As good", "agree"))
        assert result.best == ridge[0].best
    assert "leading" in labels(result.plot())
    assert "Best:" in str(edited(ridge, [0]))
    wide = quick({"beta.sigma": np.geomspace(1e-5, 10, 40)})
    assert wide.table["reliable"].mean() < 0.5
    assert "Best:" in str(wide)


def test_a_criterion_agrees_only_if_it_can_tell(ridge):
    def criteria(untrusted, lowered=0.0):
        data = ridge[0]._view.data.copy(deep=True)
        waic = list(data["criterion"].values).index("waic")
        data["trusted"][untrusted, waic] = False
        data["score"][untrusted, waic] -= lowered
        return line(pcv.PriorSelection(data, []), "Criteria")

    assert criteria([0]).startswith("Criteria: waic")
    assert "iscv" not in criteria([0]), "without smoothing it is loo, and cannot confirm it"
    assert "waic cannot tell, being unreliable for 1 of 25" in criteria([0], lowered=2.0)
    assert "waic cannot tell" in criteria([row for row in range(25) if abs(row - ridge[0]._view.best) > 1])


@pytest.mark.slow
def test_generalization_is_a_total_over_the_test_points(tmp_path):
    with pm.Model() as model:
        mean = pm.math.dot(pm.Data("X", X[:60]), pm.Normal("beta", 0, 1, shape=3))
        pm.Normal("y", mean, 1, observed=pm.Data("data", Y[:60]), shape=mean.shape)
    scales, test = [0.05, 1], slice(60, 72)
    result = sweep(model, {"beta.sigma": scales}, criterion="generalization", holdout={"X": X[test], "data": Y[test]})
    exact = []
    for scale in scales:
        cov = np.linalg.inv(X[:60].T @ X[:60] + np.eye(3) / scale**2)
        spread = np.sqrt(1 + ((X[test] @ cov) * X[test]).sum(1))
        exact.append(stats.norm.logpdf(Y[test], X[test] @ cov @ X[:60].T @ Y[:60], spread).sum())
    assert np.ptp(exact) > 0.5
    np.testing.assert_allclose(result.table["elpd_diff"], exact - max(exact), atol=0.15)
    np.testing.assert_allclose(-12 * result.table["generalization"], exact, atol=0.15)
    np.testing.assert_allclose(result.compare().filter(regex="^elpd(_loo)?$").squeeze(), sorted(exact)[::-1], atol=0.15)
    assert "on 12 test points" in str(result)

    # A file without the attribute "tested" holds totals over as many points as were fitted.
    result.save(tmp_path / "new.nc")
    old = xr.load_dataset(tmp_path / "new.nc")
    old = old.assign({name: 5 * old[name] for name in ("elpd_diff", "dse", "mcse", "pointwise")})
    old["nats_per_score"].loc["generalization"] = 60
    del old.attrs["tested"]
    old.to_netcdf(tmp_path / "old.nc", engine="h5netcdf")
    for name in ("new.nc", "old.nc"):
        pd.testing.assert_frame_equal(pcv.load(tmp_path / name).table, result.table)
        pd.testing.assert_frame_equal(pcv.load(tmp_path / name).compare(), result.compare())


@pytest.fixture
def twin_of_waic(monkeypatch):
    """Registers a criterion with WAIC's properties and another name."""
    monkeypatch.setitem(criteria.CRITERIA, "twin", replace(criteria.WAIC, name="twin", title="TWIN", default=False))


def with_twin(data):
    """A dataset with a further column, which is a copy of WAIC's."""
    names = data["criterion"].to_numpy().tolist()
    return data.sel(criterion=[*names, "waic"]).assign_coords(criterion=[*names, "twin"])


def drawn(axes):
    """The texts and the coordinates of the lines of a plot."""
    texts, lines = [], []
    for ax in np.ravel(axes):
        texts += [ax.get_title(), ax.get_ylabel(), *ax.get_legend_handles_labels()[1]]
        lines += [line.get_xydata() for line in ax.lines]
    return "\n".join(texts), lines


def test_a_criterion_that_is_added_prints_and_plots_like_waic(twin_of_waic, tmp_path, monkeypatch):
    scored = sweep(regression(X, Y), {"beta.sigma": [0.02, 0.1, 0.3, 3]}, criterion="waic", method="integrate")
    data = with_twin(scored._view.data)
    waic, twin = (pcv.PriorSelection(data.assign_attrs(criterion=name), []) for name in ("waic", "twin"))

    def swapped(text):
        return text.replace("twin", "\0").replace("waic", "twin").replace("\0", "waic")

    assert "by twin on 200 observations" in str(twin) and "loo, iscv agree" in str(twin)
    assert swapped(str(twin)) == str(waic)
    assert swapped(twin._repr_html_()) == waic._repr_html_()
    assert twin.report().replace("TWIN", "WAIC") == waic.report()
    pd.testing.assert_frame_equal(twin.compare(), waic.compare())
    assert str(twin.elpd()) == str(waic.elpd())
    for plot in ("plot", "plot_diagnostics", "plot_paths", "plot_pointwise"):
        (texts, lines), (expected_texts, expected_lines) = drawn(getattr(twin, plot)()), drawn(getattr(waic, plot)())
        assert texts.replace("twin", "waic") == expected_texts
        np.testing.assert_equal(lines, expected_lines)
    assert "twin" in drawn(waic.plot("twin"))[0]

    twin.save(tmp_path / "twin.nc")
    assert str(pcv.load(tmp_path / "twin.nc")) == str(twin)
    monkeypatch.delitem(criteria.CRITERIA, "twin")
    with pytest.raises(ValueError, match="the criterion 'twin', which is not registered"):
        pcv.load(tmp_path / "twin.nc")


def test_a_criterion_that_is_added_has_a_row_and_a_panel_in_a_study(twin_of_waic):
    model, grid = regression(X[:20], Y[:20]), {"beta.sigma": [0.1, 1]}
    options = {"datasets": 2, "test_size": 20, "random_seed": 1, "progressbar": False}
    scored = pcv.simulation_study(model, grid, lambda rng: {"y": X[:20, 0] + rng.normal(size=20)}, **options)
    study = pcv.PriorStudy(with_twin(scored._data), [])
    assert study.table.loc["twin"].tolist() == study.table.loc["waic"].tolist()
    panels = {panel.get_title(): panel for panel in study.plot()}
    np.testing.assert_equal(drawn(panels["TWIN"])[1], drawn(panels["WAIC"])[1])
