"""What is saved, pickled, printed or kept in a checkpoint survives."""

import datetime
import io
import os
import pickle

import dateutil.tz
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import FromFunctionOp
from support import DATA, quietly, sweep

import pymc_priorcv as pcv

Y = np.array([0.3, -0.4, 1.1, 0.6, 0.2, 0.9])


def normal_mean(name="m", link=lambda m: m, **coords):
    with pm.Model(coords=coords) as model:
        pm.Normal("y", link(pm.Normal(name, 0, 1)), 1, observed=Y, dims=list(coords) or None)
    return model


@pytest.fixture(scope="module")
def results():
    model, options = normal_mean("μ"), {"method": "auto"}
    checked, validated = (quietly(call, model, **options) for call in (pcv.check_priors, pcv.cross_validate))
    return checked, validated, sweep(model, {"μ.sigma": [0.1, 1]}, **options)


ZONES = [dateutil.tz.gettz("Asia/Tokyo"), dateutil.tz.tzlocal(), datetime.timezone(datetime.timedelta(minutes=-90))]


@pytest.mark.parametrize("zone", ZONES, ids=["dateutil", "local", "offset"])
def test_dates_keep_their_instants(zone, tmp_path):
    days = pd.date_range("2024-03-28", periods=6, tz=zone)
    quietly(pcv.cross_validate, normal_mean(day=days), method="auto").save(tmp_path / "days.nc")
    assert (pcv.load(tmp_path / "days.nc").predictions().indexes["day"] == days).all()


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_saving_follows_a_link_and_keeps_the_permissions(results, tmp_path):
    file, link = tmp_path / "private.nc", tmp_path / "link.nc"
    file.touch(0o600)
    link.symlink_to(file)
    results[0].save(link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert pcv.load(file).table.equals(results[0].table)


def test_a_full_disk_raises_and_leaves_the_old_file(results, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "old.nc").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        results[0].save(tmp_path / "old.nc")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_results_can_be_pickled(results):
    for result in results:
        copy = pickle.loads(pickle.dumps(result))
        assert copy.table.equals(result.table) and str(copy) == str(result)


def test_a_report_refuses_a_format_that_it_does_not_write(results, tmp_path):
    with pytest.raises(ValueError, match=r"not as \.docx"):
        results[0].report(tmp_path / "appendix.docx")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii"])
def test_printing_survives_a_narrow_console(results, encoding, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr("sys.stdout", console)
    print(*results, results[0].report(), results[2].report(), flush=True)
    assert rb"\u03bc.sigma" in console.buffer.getvalue()


def test_a_checkpoint_serves_the_same_model_however_it_is_written(tmp_path):
    options = {"method": "refit", "checkpoint": tmp_path, "draws": 200, "max_refits": 0}
    first = sweep(normal_mean(), {"m.sigma": [0.3, 1]}, **options)
    files = sorted(tmp_path.iterdir())
    again = sweep(normal_mean(link=lambda m: (3 * m + 1 - m) / 2 - 0.5), {"m.sigma": [0.1 * 3, 1 + 1e-15]}, **options)
    assert sorted(tmp_path.iterdir()) == files
    np.testing.assert_allclose(again.table["loo"], first.table["loo"], rtol=1e-9)


def test_a_checkpoint_refuses_a_function_with_another_body(tmp_path):
    def study(factor):
        link = FromFunctionOp(lambda m: np.asarray(factor * m), [pt.dscalar], [pt.dscalar], None)
        options = {"datasets": 1, "test_size": 6, "method": "auto", "checkpoint": tmp_path}
        simulate = lambda rng: {"y": rng.normal(size=6)}  # noqa: E731
        return quietly(pcv.simulation_study, normal_mean(link=link), {"m.sigma": [0.3, 1]}, simulate, **options)

    assert study(1).scores.equals(study(1).scores)
    with pytest.raises(ValueError, match="another model"):
        study(1.01)


def test_a_study_of_format_1_refuses_another_model(tmp_path):
    for file in (DATA / "checkpoint1-pymc5/study").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", -1, 1), 1, observed=np.zeros(10))
    with pytest.raises(ValueError, match="another model"):
        simulate = lambda rng: {"y": rng.normal(1, 1, 10)}  # noqa: E731
        quietly(pcv.simulation_study, model, {"m.sigma": [0.3, 3]}, simulate, datasets=2, checkpoint=tmp_path)
