import os

# Tests run side by side on small models. Neither threads nor optimised machine code would pay for their start.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "NUMBA_OPT": "0"}

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from support import FULL, regression, regression_data, sweep

from pymc_priorcv.engine.sampling import ensemble, nuts, step_methods

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def no_sampling(monkeypatch):
    def refuse(*_):
        pytest.fail("the sampler was called")

    monkeypatch.setattr(nuts, "sample", refuse)
    monkeypatch.setattr(ensemble, "sample", refuse)
    monkeypatch.setattr(step_methods, "sample_with_pymc", refuse)


@pytest.fixture(scope="session")
def ridge():
    """A sweep at the default settings, with its data and scales."""
    X, y = regression_data()
    scales = np.geomspace(0.03, 10, 25)
    result = sweep(regression(X, y), {"beta.sigma": scales}, include=["free_energy"], **FULL)
    return result, X, y, scales
