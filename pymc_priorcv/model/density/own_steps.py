"""Refuse variables whose prior lives in a step method, and so is missing from the model's log-density."""

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.tensor.random.op import RandomVariable

from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.upstream import compat
from pymc_priorcv.upstream.pymc import competence

from .normalizer import is_normalised, nested_nodes

#: A density is compared at these distances from the start: a real one changes over the near or the far one.
_DISTANCES = (0, 1, 1e3)


def check_own_steps(keys: Keys) -> None:
    """Refuse an unknown distribution that has a foreign step method, or whose log-density is a constant."""
    model = keys.model
    for rv in model.free_RVs:
        if is_normalised(model, rv):
            continue
        step = _claimed_by(rv)
        if step or _has_placeholder_density(keys, rv):
            where = f"the step method {step}" if step else "a step method of its own"
            raise ValueError(
                f"The prior of {rv.name!r} lives in {where}, as BART's does, and not in the model's log-density, so "
                "it would be scored as if it were flat. Use a prior that has a density, such as a spline or an "
                "HSGP, or fit each candidate with pm.sample and compare them with az.loo."
            )


def _is_foreign(kind: type) -> bool:
    """Whether the class comes from outside PyMC and PyTensor."""
    return not kind.__module__.startswith(("pymc.", "pytensor."))


def _claimed_by(rv: Variable) -> str:
    """The name of a step method from outside PyMC that suits this variable at least as well as PyMC's own."""
    ranks = {step: competence(step, rv) for step in compat.step_methods()}
    best = max(ranks.values())
    rivals = [step.__name__ for step, rank in ranks.items() if _is_foreign(step) and rank == best]
    return min(rivals, default="")


def _has_placeholder_density(keys: Keys, rv: Variable) -> bool:
    """Whether a distribution from outside PyMC gives the same log-density everywhere."""
    ops = [node.op for node in nested_nodes(keys.model, rv)]
    kinds = [type(op) for op in ops if isinstance(op, RandomVariable | pm.SymbolicRandomVariable)]
    # A CustomDist is a class made on the spot, and a flat one is what its author asked for.
    if not any(_is_foreign(kind) and not issubclass(kind, CustomDistRV | CustomSymbolicDistRV) for kind in kinds):
        return False
    start = keys.start[rv]
    direction = np.random.default_rng(0).normal(size=start.shape)
    values = [(start + distance * direction).astype(rv.dtype) for distance in _DISTANCES]
    try:
        log_densities = [keys.value(pm.logp(rv, value, warn_rvs=False)).sum() for value in values]
    except (NotImplementedError, TypeError, ValueError):
        return False  # Building the model's log-density reports this.
    return bool(np.isfinite(log_densities).all() and np.ptp(log_densities) == 0)
