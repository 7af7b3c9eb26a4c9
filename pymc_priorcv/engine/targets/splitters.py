"""Make a splitter's shuffling follow ``random_seed``."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def is_splitter(cv: Any) -> bool:
    """Whether ``cv`` is an object with scikit-learn's ``split``."""
    return hasattr(cv, "split") and not isinstance(cv, str | bytes | type)


@contextmanager
def seeded(cv: Any, seed: int) -> Iterator[Any]:
    """Yield a stand-in for ``cv`` whose folds, within the block, depend only on its own seed or else on ``seed``.

    The user's object and NumPy's global generator are left as they were.
    """
    if not is_splitter(cv):
        yield cv
    elif hasattr(cv, "random_state"):
        own = cv.random_state
        stand_in = copy.copy(cv)
        # A generator is copied, since drawing from it would change the next call's folds.
        state = seed if own is None or own is np.random else copy.deepcopy(own)
        object.__setattr__(stand_in, "random_state", state)  # This also suits a frozen dataclass.
        yield stand_in
    else:
        # A splitter that wraps another, or has no such attribute, can only be reached through the global generator.
        before = np.random.get_state()
        np.random.seed(seed)
        try:
            yield cv
        finally:
            np.random.set_state(before)
