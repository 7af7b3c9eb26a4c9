import numpy as np
import pandas as pd
import pytest
from support import quietly, regression, regression_data, slides_cv, slides_log_normalizer, slides_model

import pymc_priorcv as pcv

MUS = np.linspace(-2.5, 2.5, 51).round(1)


@pytest.mark.slow
def test_a_small_version_of_the_slides_study():
    drawn = []

    def simulate(rng):
        drawn.append(rng.normal(1, 1, 25))
        return {"x": drawn[-1]}

    options = {"include": ["waicrs"], "log_normalizer": slides_log_normalizer, "draws": 1000, "chains": 4}
    study = quietly(
        pcv.simulation_study, slides_model(np.zeros(25)), {"mu": MUS}, simulate, datasets=8, test_size=100, **options
    )
    # Means and standard deviations of the choice over 10,000 data sets, from closed forms.
    expected = {
        "iscv": (-0.98, 0.22),
        "waic": (-0.94, 0.19),
        "waicr": (-0.93, 0.18),
        "waicrs": (-1, 0.01),
        "free_energy": (-0.3, 0.01),
        "dic": (0.45, 0.01),
    }
    for name, (mean, sd) in expected.items():
        assert abs(study.table["mean"][name] - mean) < 4 * sd / np.sqrt(8) + 0.05, name  # Half a grid step.
    exact = np.array([slides_cv(drawn[1], mu) for mu in MUS])
    first = study.choices.query("criterion == 'loo' and dataset == 0")["row"].item()
    assert exact[first] - exact.min() < 0.005
    assert np.isfinite(study.table["generalization"]).all()

    axes = study.plot()
    assert [ax.get_title() for ax in axes] == ["ISCV", "WAIC", "WAICR", "DIC", "Free energy", "Generalization loss"]
    assert all(ax.lines[0].get_ydata()[25] == 0 for ax in axes)
    assert "improper prior" in axes[0].get_legend_handles_labels()[1]


def test_literal_observations_and_checkpoints(tmp_path, monkeypatch):
    X, y = regression_data()
    arguments = regression(X, y), {"beta.sigma": [0.02, 1]}, lambda rng: {"y": X.sum(1) + rng.normal(size=30)}
    study = quietly(pcv.simulation_study, *arguments, datasets=2, checkpoint=tmp_path)
    assert (study.choices["value"] == 1).all()
    # No predictor beats the entropy of the noise, and the true model is within d / 2n or so of it.
    assert study.table["generalization"]["loo"] == pytest.approx(0.5 * np.log(2 * np.pi * np.e) + 0.05, abs=0.15)
    monkeypatch.setattr("pymc_priorcv.selecting.study.simulation_study.run_replicate", None)
    again = quietly(pcv.simulation_study, *arguments, datasets=2, checkpoint=tmp_path)
    pd.testing.assert_frame_equal(study.table, again.table)


@pytest.mark.parametrize(
    ("data", "message"),
    [({"x": np.zeros(3)}, r"shape \(25,\)"), ({"z": 1}, "Unknown simulated"), ({"lam": 1.0}, "no observed values")],
)
def test_bad_simulators(data, message, no_sampling):
    with pytest.raises(ValueError, match=message):
        pcv.simulation_study(slides_model(np.zeros(25)), {"mu": MUS}, lambda rng: data)
