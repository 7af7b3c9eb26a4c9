"""Programs, saved results and checkpoints of each release keep working. The released*.py files wrote the fixtures."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import released
import released_0_2
from released import DATA, SCALES, STACK, Y
from scipy import stats
from support import assert_exact, gaussian

import pymc_priorcv as pcv
from pymc_priorcv.engine.sampling.store import FitStore

pytestmark = pytest.mark.filterwarnings("ignore::pymc_priorcv.PriorSelectionWarning")


def recorded(stack=STACK):
    return json.loads((DATA / f"released-{stack}.json").read_text())


def test_every_name_takes_the_same_arguments():
    present = released.signatures()
    for name, parameters in recorded()["signatures"].items():
        # What went into **options now stands in the signature.
        assert set(parameters) - {"VAR_KEYWORD **options"} <= set(present[name]), name
        by_position = [parameter for parameter in parameters if parameter.startswith("POSITIONAL")]
        assert present[name][: len(by_position)] == by_position, name
        for added in set(present[name]) - set(parameters):
            assert "=" in added or added.startswith("VAR_"), f"{name} now requires {added}"


@pytest.mark.slow
@pytest.mark.parametrize("call", released.CALLS, ids=lambda call: call.__name__)
def test_every_member_has_its_type_and_its_columns(call):
    present = released.outlines(call())
    for member, parts in recorded()["outlines"][call.__name__].items():
        # Columns may be added, but those of the release keep their order.
        assert [part for part in present.get(member, []) if part in parts] == parts, member


@pytest.mark.parametrize("stack", ["pymc5", "pymc6"])
@pytest.mark.parametrize("name", released.SAVED)
def test_a_saved_result_opens_whole(name, stack):
    result = pcv.load(DATA / f"{name}-{stack}.nc")
    present, saved = released.contents(result), recorded(stack)["saved"][name]
    for title, columns in saved.pop("frames").items():
        frame = pd.DataFrame(present["frames"][title])
        pd.testing.assert_frame_equal(frame[list(columns)], pd.DataFrame(columns), rtol=1e-9)
    # The wording of the other lines is not part of the file.
    for contents in (present, saved):
        contents["printed"] = re.findall(r"^(?:Best|Avoid|Current):.*", contents["printed"], re.MULTILINE)
    assert {title: present[title] for title in saved} == saved

    needs_no_model = set(recorded()["outlines"][released.SAVED[name].__name__]) - {"best_model", "model", "code"}
    assert set(released.outlines(result)) >= needs_no_model


def resumed(name, folder):
    """The result of a call on a copy of its checkpoint, which it must leave as it was."""
    original = DATA / f"checkpoint2-{STACK}" / name
    shutil.copytree(original, folder, dirs_exist_ok=True)
    result = released.checkpointed(name, folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        path.name: path.read_bytes() for path in original.iterdir()
    }
    return result


def covariance(scale):
    """Of the observations, with their mean integrated out."""
    return scale**2 + np.eye(len(Y))


def test_a_sweep_resumes_with_no_new_fit(tmp_path, no_sampling):
    assert_exact(resumed("sweep", tmp_path), [gaussian(Y, covariance(scale))[0] for scale in SCALES])


def test_folds_resume_with_no_new_fit(tmp_path, no_sampling):
    def loss(scale, train, test):
        """Of each test point alone, given the training points."""
        variance = 1 / (len(train) + scale**-2)
        return -stats.norm.logpdf(test, variance * train.sum(), np.sqrt(1 + variance)).sum()

    exact = [loss(scale, Y[:5], Y[5:]) + loss(scale, Y[5:], Y[:5]) for scale in SCALES]
    assert_exact(resumed("folds", tmp_path), exact, column="cv")


def test_a_study_resumes_with_no_new_fit(tmp_path, no_sampling):
    study = resumed("study", tmp_path)
    for number in (0, 1):
        stored = np.load(tmp_path / f"dataset-{number}.npz")["nats"]
        np.testing.assert_allclose(len(Y) * study.scores.sel(dataset=number, criterion="loo"), stored[:, 0])
        np.testing.assert_allclose(len(Y) * study.scores.sel(dataset=number, criterion="generalization"), stored[:, -1])


@pytest.mark.parametrize("name", released_0_2.FRAMES)
def test_a_result_of_0_2_opens_whole(name):
    saved = json.loads((released_0_2.FOLDER / "frames.json").read_text())[name]
    result = pcv.load(released_0_2.FOLDER / f"{name}.nc")
    for title, columns in released_0_2.frames(name, result).items():
        assert {column: columns[column] for column in saved[title]} == saved[title], title
    assert str(result) and result.report() and result.plot() is not None


@pytest.mark.parametrize("name", released_0_2.FRAMES)
def test_a_checkpoint_of_0_2_has_every_fit_used(name, tmp_path, monkeypatch):
    shutil.copytree(released_0_2.FOLDER / name, tmp_path, dirs_exist_ok=True)
    used, record = [], FitStore._record
    monkeypatch.setattr(FitStore, "_record", lambda *args: used.append(args[3]["points"]) or record(*args))
    table = released_0_2.call(name, checkpoint=tmp_path, **released_0_2.SHORT).table
    for file in (released_0_2.FOLDER / name).glob("*.npz"):
        assert any(np.array_equal(np.load(file)["points"], points) for points in used), file.name
    column = {"sweep": "loo", "check": "shift", "validation": "elpd"}[name]
    saved = json.loads((released_0_2.FOLDER / "frames.json").read_text())[f"{name}, sampled"][column]
    np.testing.assert_allclose(table[column], list(saved.values()), rtol=0.1)
