"""The entry points share their arguments, and the results their members."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from support import quietly, regression, regression_data

import pymc_priorcv as pcv

ENTRY_POINTS = [pcv.select_prior, pcv.optimize_prior, pcv.check_priors, pcv.cross_validate, pcv.simulation_study]
ENTRY_POINTS += [pcv.compare, pcv.bayes_factor]
X, Y = regression_data(12, 2)
CALLS = {
    pcv.select_prior: [{"beta.sigma": [0.1, 1]}],
    pcv.check_priors: [],
    pcv.cross_validate: [],
    pcv.simulation_study: [{"beta.sigma": [0.1, 1]}, lambda rng: {"y": rng.normal(size=12)}],
}


def test_a_shared_argument_has_one_default_and_stands_in_the_signature():
    defaults = {}
    for function in ENTRY_POINTS:
        parameters = inspect.signature(function).parameters
        assert {"draws", "max_fits", "max_time", "checkpoint"} <= set(parameters)
        for name, parameter in parameters.items():
            assert parameter.kind is not parameter.VAR_KEYWORD
            if parameter.default is not parameter.empty:
                assert defaults.setdefault(name, parameter.default) == parameter.default, name


@pytest.mark.parametrize("function", CALLS)
def test_every_result_has_a_table_a_plot_a_report_and_a_file(function, tmp_path):
    options = {"datasets": 2, "test_size": 12} if function is pcv.simulation_study else {}
    result = quietly(function, regression(X, Y, 1), *CALLS[function], method="auto", **options)
    text = result.report(tmp_path / "report.html")
    assert "<img" in (tmp_path / "report.html").read_text("utf-8") and "<table" in result._repr_html_()
    result.save(tmp_path / "result.nc")
    for copy in (pcv.load(tmp_path / "result.nc"), pickle.loads(pickle.dumps(result))):
        assert copy.table.equals(result.table) and copy.report() == text
        assert np.ravel(copy.plot())[0].has_data()


def test_groups_name_a_column_or_a_level_of_bambis_data(no_sampling):
    bmb = pytest.importorskip("bambi")
    index = pd.MultiIndex.from_product([list("abc"), range(4)], names=["clinic", "visit"])
    frame = pd.DataFrame({"y": Y, "x": X[:, 0], "ward": np.arange(12) // 4}, index)

    def build(scale=1.0):
        return bmb.Model("y ~ x", frame, priors={"x": bmb.Prior("Normal", mu=0, sigma=scale), "sigma": 1.0})

    tables = [
        quietly(pcv.select_prior, build, {"scale": [0.1, 1]}, groups=groups, method="auto").table
        for groups in (np.arange(12) // 4, "ward", "clinic")
    ]
    assert tables[0].equals(tables[1]) and tables[0].equals(tables[2])
    assert list(quietly(pcv.cross_validate, build(), groups="clinic", method="auto").table.index) == list("abc")


def test_a_level_whose_name_pymc_dropped_gets_the_remedy():
    index = pd.MultiIndex.from_product([list("abc"), range(4)], names=["clinic", "visit"])
    with pm.Model(coords={"row": index}) as model:
        pm.Normal("y", pm.Normal("m"), observed=Y, dims="row")
    with pytest.raises(ValueError, match=r"get_level_values\('clinic'\)"):
        pcv.cross_validate(model, groups="clinic")
