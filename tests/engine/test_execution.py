"""Executors, checkpoints and faults."""

import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from support import DATA, QUICK, assert_exact, gaussian, quietly, regression, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.core import policy
from pymc_priorcv.engine.sampling import nuts
from pymc_priorcv.upstream import compat

X, Y = regression_data()
GRID = {"beta.sigma": [0.1, 0.3, 1, 3]}
OPTIONS = {"method": "refit", "draws": 1000}


def run(**options):
    return sweep(regression(X, Y), GRID, **OPTIONS | options)


def assert_same(result, expected):
    pd.testing.assert_frame_equal(result.table, expected.table, check_exact=True)


@pytest.fixture(scope="module")
def serial():
    return run()


def compiled_here():
    return [id(x) for x in nuts._COMPILED.values()]


@pytest.mark.slow
def test_a_process_pool_compiles_once_and_survives_a_dead_worker(serial):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(run(executor=pool), serial)
        compiled = pool.submit(compiled_here).result()
        assert_same(run(executor=pool), serial)
        assert len(compiled) == 1
        assert pool.submit(compiled_here).result() == compiled

        class Fatal:
            count = 0

            def submit(self, *args):
                self.count += 1
                return pool.submit(os._exit, 1) if self.count == 3 else pool.submit(*args)

        result = run(executor=Fatal())
    assert_same(result, serial)
    assert sum("BrokenProcessPool" in note for note in result.notes) == 1


@pytest.mark.slow
@pytest.mark.skipif(not compat.PYMC_6, reason="slow, and the process pool covers sending PyMC 5 graphs")
def test_a_dask_cluster_runs_sweeps_and_studies():
    from distributed import Client, LocalCluster

    def both(executor):
        model, simulate = regression(X, Y), lambda rng: {"y": X[:, 0] + rng.normal(size=30)}
        options = {"draws": 200, "tune": 100, "executor": executor}
        study = quietly(pcv.simulation_study, model, {"beta.sigma": [0.5, 1]}, simulate, datasets=2, **options)
        return sweep(model, GRID, method="refit", **options), study

    where = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **where) as cluster, Client(cluster) as client:
        spread = both(client.get_executor())
    closed = sweep(regression(X, Y), GRID, method="refit", draws=200, tune=100, executor=client)
    assert any("executor lost" in note for note in closed.notes)
    pd.testing.assert_frame_equal(closed.table, spread[0].table, rtol=1e-9)
    for found, expected in zip(spread, both(None)):
        assert not any("executor lost" in note for note in found.notes)
        pd.testing.assert_frame_equal(found.table, expected.table, rtol=1e-9)


def test_threads(serial):
    with ThreadPoolExecutor(2) as pool:
        assert_same(run(executor=pool), serial)


def failing(monkeypatch, error, when):
    calls, original = [], nuts.sample

    def sample(density, job):
        calls.append(job)
        if when(len(calls)):
            raise error
        return original(density, job)

    monkeypatch.setattr(nuts, "sample", sample)
    return calls


def test_failed_fits_lose_only_themselves(serial, monkeypatch):
    failing(monkeypatch, RuntimeError("no luck"), lambda call: call in (1, 4))
    with pytest.warns(pcv.PriorSelectionWarning) as caught:
        result = pcv.select_prior(regression(X, Y), GRID, **QUICK | OPTIONS)
    assert sum("no luck (2×)" in str(w.message) for w in caught) == 1
    assert list(result.table["reliable"]) == [False, True, True, False]
    assert list(result.table["loo"][1:3]) == list(serial.table["loo"][1:3])


@pytest.mark.slow
def test_resuming_after_an_interrupt(serial, tmp_path, monkeypatch):
    calls = failing(monkeypatch, KeyboardInterrupt(), lambda call: call == 3)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path)
    assert len(list(tmp_path.glob("*.npz"))) == 2
    assert_same(run(checkpoint=tmp_path, random_seed=None), serial)
    assert len(calls) == serial._view.data.attrs["fits"] + 1

    next(tmp_path.glob("*.npz")).write_bytes(b"PK\x03\x04 cut short")
    assert_same(run(checkpoint=tmp_path), serial)


@pytest.mark.slow
def test_resuming_after_a_killed_process(tmp_path, monkeypatch):
    script = f"""
import os, sys
sys.path.append("..")
import test_execution
from pymc_priorcv.engine.sampling import nuts
calls, original = [], nuts.sample
nuts.sample = lambda *args: os._exit(9) if calls.append(1) or len(calls) == 2 else original(*args)
test_execution.run(method="reweight", draws=200, checkpoint={str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, timeout=300).returncode == 9
    expected = run(method="reweight", draws=200)
    calls = failing(monkeypatch, None, lambda call: False)
    assert_same(run(method="reweight", draws=200, checkpoint=tmp_path), expected)
    assert len(calls) == expected._view.data.attrs["fits"] - 1


@pytest.mark.slow
def test_foreign_checkpoints_are_refused(tmp_path):
    folder = tmp_path / "fits"
    run(checkpoint=folder)
    before = sorted(folder.iterdir())
    for model, grid, options, reason in [
        (regression(X, Y + 1), GRID, {}, "model or data set"),
        (regression(X[:, :2], Y), GRID, {}, "model or data set"),
        (regression(X, Y), {"beta.sigma": [1, 2]}, {}, "grid"),
        (regression(X, Y), GRID, {"draws": 500}, "setting"),
        (regression(X, Y), GRID, {"random_seed": 2}, "random_seed"),
    ]:
        with pytest.raises(ValueError, match=f"another {reason}"):
            sweep(model, grid, checkpoint=folder, **OPTIONS | options)
    assert sorted(folder.iterdir()) == before
    with pytest.raises(ValueError, match="not a checkpoint"):
        run(checkpoint=tmp_path)
    manifest = folder / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format 99"):
        run(checkpoint=folder)


@pytest.mark.slow
def test_nothing_outlives_a_result(serial):
    compiled, result = set(compiled_here()), run()
    watched = [weakref.ref(x) for x in (result._sweep.store, *result._sweep.store.fits)]
    del result
    gc.collect()
    assert not any(reference() for reference in watched)
    assert len(set(compiled_here()) - compiled) <= 1


def test_checkpoints_of_the_first_release_resume(tmp_path, monkeypatch):
    """The plan is no longer the one that wrote them, yet every fit is used. Only one without the outlier may be new."""
    shutil.copytree(DATA / f"checkpoint1-pymc{pm.__version__[0]}", tmp_path / "old")
    y, scales = np.array([0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 9.0]), [0.05, 0.3, 1, 3]
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", 0, 1), 1, observed=y)
    stored = [np.load(path)["points"] for path in (tmp_path / "old/sweep").glob("*.npz")]
    first = sweep(model, {"m.sigma": scales}, checkpoint=tmp_path / "old/sweep", draws=200, method="auto")
    assert_exact(first, [gaussian(y, s**2 + np.eye(10))[0] for s in scales])
    added = first._sweep.store.fits[len(stored) :]
    assert [fit.state.fold.unit for fit in added] in ([], [9])
    for points in stored:
        assert any(np.array_equal(points, fit.arrays["points"]) for fit in first._sweep.store.fits)

    failing(monkeypatch, KeyboardInterrupt(), lambda call: True)
    assert_same(sweep(model, {"m.sigma": scales}, checkpoint=tmp_path / "old/sweep", draws=200, method="auto"), first)
    options = {"datasets": 2, "checkpoint": tmp_path / "old/study", "draws": 200}
    study = quietly(
        pcv.simulation_study, model, {"m.sigma": [0.3, 3]}, lambda rng: {"y": rng.normal(1, 1, 10)}, **options
    )
    np.testing.assert_allclose(10 * study.scores[0, :, 0], np.load(tmp_path / "old/study/dataset-0.npz")["nats"][:, 0])


@pytest.mark.parametrize("options", [{}, {"cv": 3}])
def test_a_checkpoint_of_another_plan_gets_only_what_it_lacks(options, tmp_path, monkeypatch):
    """The other plan made the same fits in reverse order, and was stopped before its last."""
    fresh = run(checkpoint=tmp_path, **options)
    files = sorted(tmp_path.glob("*.npz"), key=lambda path: int(path.name.partition("-")[0]))
    files.pop(0).unlink()
    for number, path in enumerate(reversed(files), start=1):
        path.rename(tmp_path / f"{number}-old{path.name.partition('-')[2]}")
    calls = failing(monkeypatch, None, lambda call: False)
    resumed = run(checkpoint=tmp_path, **options)
    added = len(calls)
    assert added <= 2 and len(resumed._sweep.store.fits) == len(list(tmp_path.glob("*.npz"))) == len(files) + added
    np.testing.assert_allclose(resumed.table["elpd_diff"], fresh.table["elpd_diff"], atol=0.3)
    assert_same(run(checkpoint=tmp_path, **options), resumed)
    assert len(calls) == added


@pytest.mark.slow
def test_an_automatic_call_that_made_fits_still_integrates_when_resumed(tmp_path, monkeypatch):
    """Its points are draws here, so its checkpoint holds fits, as that of a call by reweighting does."""
    monkeypatch.setattr(policy, "MAX_OUTER", 0)
    with pm.Model() as model:
        pm.Normal("y", pm.HalfNormal("tau") * pm.Normal("z", shape=30), observed=1.3 * Y)
    options = {"method": "auto", "checkpoint": tmp_path, "draws": 1000, "chains": 4}
    first, resumed = (sweep(model, {"tau.sigma": [0.5, 1]}, **options) for _ in range(2))
    assert list(tmp_path.glob("*.npz"))
    assert resumed._view.data.attrs["method"] == "integrate"
    assert_same(resumed, first)
