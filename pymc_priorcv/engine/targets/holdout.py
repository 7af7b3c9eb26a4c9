"""The log-likelihood of held-out data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.core.errors import listing, unknown
from pymc_priorcv.model.candidate import Candidate, Variant
from pymc_priorcv.model.density.joint import Density, Hyper, graphs_of
from pymc_priorcv.model.density.observations import scored_names
from pymc_priorcv.model.editing import alignment
from pymc_priorcv.model.editing.keys import Keys
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.model.space import Space

#: Densities with the hyperparameters at which to evaluate them. Their observations are the test set.
TestSet = list[tuple[Density, Hyper]]


class Holdout:
    """Called with a candidate, returns the density of its model with the test values in its ``pm.Data``."""

    def __init__(self, space: Space, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping) or not values:
            raise TypeError("holdout must be a dict from pm.Data names to test values, such as {'y': y_test}.")
        if shared := set(values) & set(space.candidates[0].row):
            raise ValueError(f"{sorted(shared)} is in both the grid and holdout. Keep it in one.")
        self.space, self.values = space, values
        self._densities: dict[Variant, Density] = {}
        self(space.candidates[0])  # Bad test values are refused now, before anything is fitted.

    def __call__(self, candidate: Candidate) -> TestSet:
        variant = candidate.variant
        hyper = candidate.hyper[: len(variant.terms.hypers)]
        if variant not in self._densities:
            self._densities[variant] = self._test_density(candidate, hyper)
        return [(self._densities[variant], hyper)]

    def _test_density(self, candidate: Candidate, hyper: Hyper) -> Density:
        """The density of the candidate's variant, with the test data in place of the training data."""
        try:
            terms = self.space.terms(candidate.row, dict(zip(candidate.variant.terms.hypers, hyper)), self._set_data)
            density = Density(terms, graphs_of(terms), lifted={}, example=hyper, groups=None)
        except _BadHoldout:
            raise
        except (AssertionError, IndexError, ValueError) as error:
            raise ValueError(
                f"The holdout values do not fit the model ({str(error).splitlines()[0]}). Give test values "
                "for every pm.Data that has one entry per observation."
            ) from error
        if [e.shape for e in density.layout.entries] != [e.shape for e in candidate.density.layout.entries]:
            raise ValueError(
                "The holdout values change the number of parameters, so the posterior does not apply to "
                "them. Index a fixed set of parameters with a pm.Data, or use groups=."
            )
        return density

    def _set_data(self, model: Model) -> None:
        """Put the test values in a private copy of the model. They must replace the data of all that is scored."""
        keys = Keys(model)
        try:
            values = alignment.for_data(keys, self.values, "holdout")
        except ValueError as error:
            raise _BadHoldout(*error.args) from None
        changed = [_set_value(keys, name, given) for name, given in values.items()]
        scored = [model.named_vars[name] for name in scored_names(keys, self.space.var_names)]
        # A scored Potential has no observed values, so its own graph must change.
        unchanged = [x.name for x in scored if not depends([model.rvs_to_values.get(x, x)], changed)]
        if unchanged:
            raise _BadHoldout(
                f"holdout leaves the observed values of {listing(map(repr, unchanged))} as they were. Put them in a "
                "pm.Data and give test values for it, or leave the variable out of var_names."
            )


def _set_value(keys: Keys, name: str, given: Any) -> Variable:
    """Give a ``pm.Data`` its test value, resize its dimensions to match, and return it."""
    model, data = keys.model, keys.named(name)
    if data not in model.data_vars:
        raise _BadHoldout(*unknown("pm.Data in holdout", name, [x.name for x in model.data_vars]).args)
    value = np.asarray(given)
    if value.ndim != data.ndim or not value.size or not np.isfinite(value).all():
        raise _BadHoldout(f"holdout[{name!r}] must be a finite, non-empty array with {data.ndim} axes.")
    if not data.dtype.startswith("float") and not np.array_equal(value.astype(data.dtype), value):
        raise _BadHoldout(f"holdout[{name!r}] has fractions, but that pm.Data holds integers.")
    data.set_value(np.array(value, dtype=data.dtype, order="C"))
    for dim, size in zip(model.named_vars_to_dims.get(data.name) or (), value.shape):
        if isinstance(model.dim_lengths.get(dim), SharedVariable):
            model.dim_lengths[dim].set_value(size)
    return data


class _BadHoldout(ValueError):
    """An error whose message is already complete."""
