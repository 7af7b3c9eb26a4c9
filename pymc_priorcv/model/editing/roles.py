"""What a model's graph says of its free variables: which are imputed values, and which data each one reaches."""

from typing import NamedTuple

from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import AllocEmpty

from pymc_priorcv.core.aliases import Model, Variable
from pymc_priorcv.model.graph.rewrites import depends


class Imputation(NamedTuple):
    """The names of a variable whose data have gaps, and of the two parts into which PyMC splits it."""

    whole: str
    observed: str
    missing: str


def imputations(model: Model) -> list[Imputation]:
    """Find the observed variables that have missing data, which PyMC imputes.

    PyMC makes each a Deterministic: an empty array, into which it writes a free variable and then an observed one.
    """
    found = []
    for whole in model.deterministics:
        joined = whole.owner.inputs[0] if whole.owner and len(whole.owner.inputs) == 1 else whole
        partly_filled, observed = _assignment(joined)
        if observed not in model.observed_RVs:
            continue
        empty, missing = _assignment(partly_filled)
        if missing not in model.free_RVs:
            continue
        if any(x.owner and isinstance(x.owner.op, AllocEmpty) for x in ancestors([empty])):
            found.append(Imputation(whole.name, observed.name, missing.name))
    return found


def _assignment(variable: Variable) -> tuple[Variable, Variable]:
    """The array and the values, if the variable is an array with some entries set. Otherwise None for both."""
    node = variable.owner
    if node is None or not getattr(node.op, "set_instead_of_inc", False):
        return None, None
    return node.inputs[0], node.inputs[1]


def imputed(model: Model) -> set[str]:
    """The free variables that are missing data. Their distribution is a likelihood, and no prior."""
    return {imputation.missing for imputation in imputations(model)}


def terms_reached(model: Model, rv: Variable) -> list[str]:
    """The observed variables and Potentials that a free variable enters, directly or through other free variables."""
    return [term.name for term in model.observed_RVs + model.potentials if depends([term], [rv])]
