"""One question has one answer, whatever the order of the labels, the shape of the data or the repeats of folds."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from support import linear, quietly, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.core.box import Box
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.upstream import compat

X, Y = regression_data(12)
ROWS, SCALES, PLACES = np.arange(12), [0.1, 0.5, 3], ["north", "south", "west"]
GRID = {"beta.sigma": SCALES}
VALUES = pd.Series([0.1, 5, 0.7], PLACES)
#: Each example scores a model, so there are few, and always the same.
FEW = settings(max_examples=2, deadline=None, derandomize=True, database=None)
UNROUNDED = {"round_to": "none"} if compat.ARVIZ_1 else {}


def integrated(model, grid=GRID, **options):
    return sweep(model, grid, method="integrate", **options)


def regression(order=ROWS, shape=(12,), columns=3):
    """The rows in this order, labelled by their years if they are flat."""
    with pm.Model(coords={"year": 2000 + order}) as model:
        mean = (X[order, :columns] @ pm.Normal("beta", shape=columns)).reshape(shape)
        pm.Normal("y", mean, observed=Y[order].reshape(shape), dims="year" if len(shape) == 1 else None)
    return model


def refitted(train, row, scale):
    """The loss at one row, from the conjugate posterior of the training rows."""
    covariance = np.linalg.inv(X[train].T @ X[train] + np.eye(3) / scale**2)
    mean = covariance @ X[train].T @ Y[train]
    return -stats.norm.logpdf(Y[row], X[row] @ mean, np.sqrt(1 + X[row] @ covariance @ X[row]))


def assert_losses(result, losses):
    """``losses`` is (candidates, observations)."""
    gains = losses[losses.sum(axis=1).argmin()] - losses
    assert np.ptp(gains.sum(axis=1)) > 0.1
    np.testing.assert_allclose(result.table["elpd_diff"], gains.sum(axis=1), atol=1e-6)
    if not result._view.data.attrs["horizon"]:
        np.testing.assert_allclose(result.table["dse"], np.sqrt(gains.shape[1]) * gains.std(axis=1), atol=1e-6)


@pytest.mark.slow
@FEW
@given(order=st.permutations(ROWS.tolist()))
@example(order=ROWS[::-1].tolist())
def test_permuting_rows_with_their_labels(order):
    losses = np.array([[refitted(ROWS[:row], row, scale) for row in ROWS[4:]] for scale in SCALES])
    assert_losses(integrated(regression(np.array(order)), cv=pcv.future(4)), losses)


@pytest.mark.slow
@FEW
@given(repeats=st.lists(st.integers(1, 6), min_size=3, max_size=3))
@example(repeats=[10, 1, 3])
def test_repeating_folds(repeats):
    folds = [(ROWS[fold != ROWS % 3], ROWS[fold::3]) for fold in np.repeat(range(3), repeats)]
    losses = np.array([[refitted(ROWS[row % 3 != ROWS % 3], row, scale) for row in ROWS] for scale in SCALES])
    assert_losses(integrated(regression(), cv=folds), losses)


@pytest.mark.filterwarnings("ignore:Estimated elpd_diff using observations")
@pytest.mark.parametrize(("shape", "cv"), [((12, 1), None), ((1, 12), None), ((4, 3), None), ((12, 1), 12)])
def test_reshaping_data(shape, cv):
    losses = np.array([[refitted(np.delete(ROWS, row), row, scale) for row in ROWS] for scale in SCALES])
    shaped, flat = integrated(regression(shape=shape), cv=cv), integrated(regression(), cv=cv)
    assert_losses(shaped, losses)
    frame = az.compare({"shaped": shaped.elpd(0), "flat": flat.elpd(2)}, **UNROUNDED)
    gain = losses[0] - losses[2]
    assert frame["elpd_diff"].abs().max() == pytest.approx(abs(gain.sum()))
    assert frame["dse"].max() == pytest.approx(np.sqrt(12) * gain.std())


@pytest.mark.filterwarnings("ignore:Estimated elpd_diff using observations")
@pytest.mark.parametrize("shape", [(12, 1), (12,)])
def test_a_column_stands_beside_arviz_own_loo(shape):
    covariance = np.linalg.inv(X.T @ X + np.eye(3) / 0.1**2)
    beta = np.random.default_rng(0).multivariate_normal(covariance @ X.T @ Y, covariance, (2, 1000))
    groups = {"posterior": beta, "log_likelihood": stats.norm.logpdf(Y, beta @ X.T).reshape(2, 1000, *shape)}
    dims = ("chain", "draw", "row", "column")
    idata = compat.container({name: xr.Dataset({"y": (dims[: x.ndim], x)}) for name, x in groups.items()})
    ours = integrated(regression(shape=(12, 1))).elpd(0)
    frame = az.compare({"ours": ours, "theirs": az.loo(idata, pointwise=True)}, **UNROUNDED)
    assert frame["dse"].max() < 0.05 and frame["elpd_diff"].abs().max() < 0.05


def by_place(x=X, y=Y):
    with pm.Model(coords={"place": PLACES, "row": range(len(y))}) as model:
        mean = pm.Data("x", x, dims=("row", "place")) @ pm.Normal("beta", dims="place")
        pm.Normal("y", mean, observed=pm.Data("seen", y, dims="row"), dims="row")
    return model


@FEW
@given(order=st.permutations(PLACES))
def test_permuting_a_value_with_its_labels(order):
    values = [VALUES[order], xr.DataArray(2 * VALUES[order].rename_axis("place")), pd.Series(3 * VALUES.to_numpy())]
    result = integrated(by_place(), {"beta.sigma": values})
    exact, _ = linear(X, Y, [factor * VALUES.to_numpy() for factor in (1, 2, 3)])
    np.testing.assert_allclose(12 * result.table["loo"], exact)
    assert result.code({"beta.sigma": VALUES[::-1]}) == result.code(0)


TABLE = pd.DataFrame([[1.0, 2, 3], [4, 5, 6], [7, 8, 9]], list("abc"), PLACES)


@pytest.fixture(scope="module")
def source():
    with pm.Model(coords={"kind": list("abc"), "place": PLACES, "reversed": PLACES[::-1], "id": [2, 0, 1]}) as model:
        pm.Normal("table", dims=("kind", "place"))
        pm.Truncated("cut", pm.StudentT.dist(3, sigma=np.ones(3)), lower=0, dims="place")
        pm.MvNormal("joint", np.zeros(3), np.eye(3), dims="place")
        pm.Normal("back", dims="reversed")
        pm.Normal("plain", shape=3)
        pm.Normal("numbered", dims="id")
        pm.Data("data", np.ones(3), dims="place")
    return Source(model)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("table.sigma", TABLE.iloc[::-1, ::-1].T, TABLE),
        ("table.sigma", xr.DataArray(TABLE.to_numpy().T, dims=("place", "kind")), TABLE),
        ("table.sigma", TABLE.rename_axis(index="kind", columns="place").T.stack(), TABLE),
        ("table.sigma", TABLE["west"][::-1], TABLE[["west"]]),
        ("table.sigma", VALUES[::-1], VALUES),
        ("cut.sigma", VALUES[::-1], VALUES),
        ("joint.mu", VALUES[::-1], VALUES),
        ("joint.cov", pd.DataFrame(np.diag(VALUES), PLACES, PLACES).iloc[::-1, [1, 0, 2]], np.diag(VALUES)),
        ("data", VALUES[::-1], VALUES),
        ("numbered.mu", pd.Series([5.0, 6, 7], pd.RangeIndex(3, name="id")), [7, 5, 6]),
    ],
)
def test_values_are_aligned(source, key, value, expected):
    np.testing.assert_array_equal(source.parse({key: [value]}).rows[0][key], expected)


def test_tables_of_values_shared_keys_and_bounds_are_aligned(source):
    for table in (TABLE.iloc[:, ::-1], xr.DataArray(TABLE.iloc[:, ::-1])):
        rows = source.parse({("cut.sigma", "back.sigma"): table}).rows
        np.testing.assert_array_equal([row["cut.sigma"] for row in rows], TABLE)
        np.testing.assert_array_equal([row["back.sigma"] for row in rows], TABLE.iloc[:, ::-1])
    box = Box({"cut.sigma": (VALUES[::-1], 2 * VALUES)}, source.align)
    np.testing.assert_array_equal([box.low, box.high], [VALUES, 2 * VALUES])
    with pytest.raises(ValueError, match="labels in different orders"):
        quietly(pcv.optimize_prior, source.keys.model, {("cut.sigma", "back.sigma"): (VALUES, 9)})


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"data": [VALUES[:2]]}, "labels of 'place': it lacks 'west'"),
        ({"data": [VALUES.rename({"west": "east"})]}, "lacks 'west', and has 'east' besides"),
        ({"data": [VALUES.rename({"west": "north"})]}, "repeats labels"),
        ({"data": [xr.DataArray(np.ones(3), dims="kind")]}, "dimension 'kind' where the model has 'place'"),
        ({"data": TABLE.reset_index(drop=True).T}, "Transpose"),
        ({"numbered.mu": [pd.Series([5, 6, 7])]}, "labels or mere positions"),
        ({"plain.mu": [pd.Series([7, 5, 6]).sort_values()]}, "labels or mere positions"),
    ],
)
def test_labels_that_do_not_fit_are_refused(source, grid, message):
    with pytest.raises(ValueError, match=message):
        source.parse(grid)


def test_a_parameter_of_pymc_dims_keeps_its_own_order_of_dimensions():
    with pm.Model(coords={"kind": list("abc"), "place": PLACES}) as model:
        for name, sigma in {"number": 1, "transposed": pmd.as_xtensor(np.ones((3, 3)), dims=("place", "kind"))}.items():
            pmd.Normal(name, 0, sigma, dims=("kind", "place"))
    source, by_kind = Source(model), TABLE["west"][::-1]
    for name in ("number", "transposed"):
        key = f"{name}.sigma"
        edited, _ = source.keys.edit({key: source.keys.arrays(key, [source.align(key, by_kind)])[0]})
        log_density = edited.compile_logp(edited[name], mode="FAST_COMPILE", sum=False)
        [at_zero] = log_density({"number": np.zeros((3, 3)), "transposed": np.zeros((3, 3))})
        np.testing.assert_allclose(at_zero, stats.norm.logpdf(np.zeros((3, 3)), 0, TABLE[["west"]]))


def test_a_model_function_is_not_given_values_in_another_order():
    def build(scale):
        with pm.Model(coords={"place": PLACES}) as model:
            pm.Normal("y", X @ pm.Normal("beta", 0, scale, dims="place"), observed=Y)
        return model

    exact, _ = linear(X, Y, [VALUES.to_numpy()])
    np.testing.assert_allclose(12 * integrated(build, {"scale": [VALUES]}).table["loo"], exact)
    with pytest.raises(ValueError, match="Reindex it"):
        integrated(build, {"scale": [VALUES, VALUES[::-1]]})


def test_a_holdout_is_aligned():
    model = by_place(X[:8], Y[:8])
    x, y = pd.DataFrame(X, columns=PLACES)[8:], pd.Series(Y)[8:]
    exact = [np.mean([refitted(ROWS[:8], row, scale) for row in ROWS[8:]]) for scale in SCALES]
    transposed = xr.DataArray(x.rename_axis(index="row", columns="place").T[::-1])
    for holdout in ({"x": x[PLACES[::-1]], "seen": y[::-1]}, {"x": transposed, "seen": y.to_numpy()}):
        np.testing.assert_allclose(integrated(model, holdout=holdout).table["generalization"], exact)
    with pytest.raises(ValueError, match=r"^holdout\['x'\] does not have the labels of 'place'"):
        integrated(model, holdout={"x": x.rename(columns={"west": "east"}), "seen": y})
    with pytest.raises(ValueError, match="its own order is unknown"):
        integrated(model, holdout={"x": X[7::-1], "seen": pd.Series(Y[:8])[::-1]})
