"""The integral of a model's prior, which the free energy needs."""

import math
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors

from .. import compat
from .clone import added_transform
from .terms import Terms

_IMPROPER = {"FlatRV", "HalfFlatRV", "ICARRV"}


def log_integral(terms: Terms) -> tuple[float, str]:
    """The log of the prior's integral, or NaN and the reason that it is unknown."""
    model = terms.model
    for potential in model.potentials:
        if potential.name not in terms.pointwise:
            return math.nan, f"the Potential {potential.name!r} leaves the prior unnormalised"
    total = 0.0
    for rv, item in zip(model.free_RVs, terms.natural_layout.entries):
        others = [x for x in model.basic_RVs if x is not rv]
        ops = [x.owner.op for x in ancestors([rv], blockers=others) if x.owner and x not in others]
        classes = {cls.__name__ for op in ops for cls in type(getattr(op, "core_op", op)).__mro__}
        if classes & _IMPROPER:
            return math.nan, f"the prior of {rv.name!r} is improper"
        if classes & compat.MISNORMALISED or any(map(_has_own_density, ops)):
            return math.nan, f"the density of {rv.name!r} is not known to integrate to one"
        transform = added_transform(model, rv)
        if transform is None:
            continue
        only_orders = type(transform).__name__ == "Ordered" and not getattr(transform, "positive", False)
        if not only_orders or not _is_exchangeable(rv):
            return math.nan, f"the transform of {rv.name!r} restricts its support by an unknown amount"
        # Each of the k! orders of exchangeable variables is equally likely.
        total -= np.prod(item.shape[:-1]) * math.lgamma(item.shape[-1] + 1)
    return float(total), ""


def _has_own_density(op: Any) -> bool:
    """Whether this is a CustomDist with a log-density of the user's."""
    return type(op).__name__.startswith(("CustomDist", "CustomSymbolicDist")) and not getattr(
        op, "inline_logprob", False
    )


def _is_exchangeable(rv: Any) -> bool:
    op = rv.owner.op
    if getattr(op, "ndim_supp", 1) != 0 or not hasattr(op, "dist_params"):
        return False
    return all(p.ndim == 0 or p.type.shape[-1] == 1 for p in op.dist_params(rv.owner))
