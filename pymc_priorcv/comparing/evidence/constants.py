"""Refuse two models whose ratio of evidences is arbitrary.

An improper prior, or a density with a missing constant, has an integral that is not known. That cancels only if both
models have the very same term, with the same priors on all that it depends on.
"""

import contextlib

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.basic import equal_computations

from pymc_priorcv.comparing.pairing import check_same_data
from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.model.candidate import Candidate, describe
from pymc_priorcv.model.density import outcomes
from pymc_priorcv.model.density.normalizer import is_normalised, unnormalised
from pymc_priorcv.model.density.terms import Terms
from pymc_priorcv.model.graph.digests import signature
from pymc_priorcv.model.graph.rewrites import depends
from pymc_priorcv.model.space import Space

_SIDES = ("the model", "the null")
_ARBITRARY = "The Bayes factor is arbitrary"


def check_constants(model: Candidate, null: Candidate) -> None:
    """Raise unless each prior term whose integral is unknown is the same in both."""
    both = model.variant.terms, null.variant.terms
    for side, (own, other) in zip(_SIDES, (both, both[::-1])):
        for name, doubt in unnormalised(own).items():
            if name not in other.priors or _signature(own, name) != _signature(other, name):
                remedy = "Give it a proper prior."
                if own.model[name] in own.model.potentials:
                    remedy = "If it is a likelihood, name it in var_names. Otherwise write it as a distribution."
                raise ValueError(
                    f"{_ARBITRARY}: in {side}, {doubt}. That does not cancel, since the other has no such term, or "
                    f"has it with other parameters. {remedy}"
                )


def _signature(terms: Terms, name: str) -> tuple:
    """Return what identifies a term of the prior, together with the priors of all that it depends on."""
    model = terms.model
    inputs = {rv.name: x for rv, x in zip(model.free_RVs, terms.values) if depends([model[name]], [rv])}
    names = sorted(inputs)
    shapes = [(item.name, item.shape) for item in terms.layout.entries if item.name in inputs]
    graphs = terms.bound([terms.priors[own] for own in dict.fromkeys([*names, name])])
    return sorted(shapes), signature([inputs[own] for own in names], graphs)


def check_keys(model: Space, null: Space) -> None:
    """Raise if some prior of the grid makes the ratio arbitrary, though the current one does not."""
    assert model.source.keys is not None
    pairs = {(ours.variant, theirs.variant): (ours, theirs) for ours, theirs in zip(model.candidates, null.candidates)}
    for ours, theirs in pairs.values():
        terms = ours.variant.terms
        unshared = [
            terms.model[model.source.keys.target(key).variable.name] for key in ours.row if key not in theirs.row
        ]
        for name, doubt in unnormalised(terms).items():
            if depends([terms.model[name]], unshared) or name not in unnormalised(theirs.variant.terms):
                raise ValueError(f"{_ARBITRARY} under {describe(ours.row)}: {doubt}. Leave that out of the grid.")


def check_likelihoods(model: Candidate, null: Candidate) -> None:
    """Raise unless two models have the same data, and likelihoods that lack either no constant or the same one."""
    both = model.variant.terms, null.variant.terms
    for side, (own, other) in zip(_SIDES, (both, both[::-1])):
        for name in (x.name for x in own.model.potentials if x.name in own.pointwise):
            raise ValueError(
                f"{_ARBITRARY}: in {side}, the Potential {name!r} may lack a constant. Write the likelihood as a "
                "distribution, or give against as fixed values."
            )
        for name in (rv.name for rv in own.model.observed_RVs if rv.name not in own.observed):
            raise ValueError(f"The evidence of {side} includes {name!r}, so add that to var_names.")
        for rv in (rv for rv in own.model.observed_RVs if not is_normalised(own.model, rv)):
            if not any(_has_same_density(rv, x) for x in other.model.observed_RVs):
                raise ValueError(
                    f"{_ARBITRARY}: in {side}, the likelihood of {rv.name!r} is not known to integrate to one, and "
                    "the other has no such likelihood. Use PyMC's own distributions, or the same one in both."
                )
    ours, theirs = map(_data, (model, null))
    if len(ours) != len(theirs):
        raise ValueError(f"The model observes {len(ours):,} values, and the null {len(theirs):,}. Give both the same.")
    remedy = "write it for the data themselves, as with a LogNormal"
    check_same_data(_SIDES, ours, theirs, ours["variable"].to_numpy(), remedy)


def _has_same_density(rv: Variable, other: Variable) -> bool:
    """Whether another variable's density is the same function of the same parameters."""
    with contextlib.suppress(Exception):  # Parameters that do not fit the other operation may raise anything.
        value, twin = rv.type(), other.owner.op.make_node(*rv.owner.inputs).default_output()
        return equal_computations(*([pm.logp(x, value, warn_rvs=False)] for x in (rv, twin)))
    return False


def _data(candidate: Candidate) -> pd.DataFrame:
    """Return each observed ``value`` in order of size, with whether its likelihood ``is_mass``."""
    terms, hyper, frames = candidate.variant.terms, candidate.hyper, []
    for name, values in zip(terms.observed, terms.data(hyper)):
        censoring = outcomes.censoring(terms, outcomes.simulation_graph(terms, name, hyper), values, hyper)
        is_mass = outcomes.is_mass(terms, name, values, censoring)
        frames.append(pd.DataFrame({"value": np.ravel(values).astype(float), "is_mass": is_mass, "variable": name}))
    return pd.concat(frames).sort_values(["value", "is_mass"])
