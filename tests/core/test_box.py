"""Ranges of hyperparameters as the unit cube."""

import numpy as np
import pytest

from pymc_priorcv.core.box import Box


def test_only_a_positive_range_is_on_a_log_scale():
    box = Box({"scale": (0.01, 100), "from_zero": (0, 100), "shift": (-3, 1)})
    np.testing.assert_allclose(box.values(np.full(3, 0.25)), [0.1, 25, -2])


def test_the_faces_of_the_cube_are_the_bounds_exactly():
    box = Box({"a": (0.1, 3), "b": (0.1, 3)})
    assert box.row(np.array([0.0, 1.0])) == {"a": 0.1, "b": 3.0}


def test_keys_that_share_an_array_get_the_same_entries():
    box = Box({"a": (0, 1), ("b", "c"): (0, [[10, 20]])})
    assert box.names == ["a", "b = c[0, 0]", "b = c[0, 1]"]
    np.testing.assert_equal(box.row(np.array([0.25, 0.5, 0.75])), {"a": 0.25, "b": [[5, 15]], "c": [[5, 15]]})


def test_a_gradient_is_pulled_back_through_sharing_and_broadcasting():
    box = Box({"a": (0.1, 3), ("b", "c"): (-1, np.ones((2, 1)))})
    rng = np.random.default_rng(0)
    point, slopes = rng.uniform(size=3), {key: rng.normal(size=(4, 2, 3)) for key in "abc"}

    def linear(point):
        return sum((slopes[key] * value).sum() for key, value in box.row(point).items())

    differences = [(linear(point + step) - linear(point - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(box.pull_back(point, slopes), differences, rtol=1e-6)


@pytest.mark.parametrize(("size", "reach"), [(1, 1), (3, 1), (6, 0.3)])
def test_profiles_move_one_hyperparameter_at_a_time_and_stay_inside(size, reach):
    center = np.linspace(0, 0.9, size)
    first, *rest = Box({"a": (np.zeros(size), 1)}).profiles(center)
    moves = np.array(rest) - center
    np.testing.assert_array_equal(first, center)
    assert ((moves != 0).sum(axis=1) == 1).all() and (moves != 0).any(axis=0).all()
    assert np.min(rest) >= 0 and np.max(rest) == 1
    assert np.abs(moves).max() == pytest.approx(reach)
