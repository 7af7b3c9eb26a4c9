"""The facts on what a score covers, which a result stores and its verdict puts in words."""

import json
from typing import Any

from pymc_priorcv.core.aliases import Model
from pymc_priorcv.core.criteria import MeanOver
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.contents import Contents
from pymc_priorcv.model.graph.program import building


def scope(problem: Problem) -> str:
    """Describe what the scores cover, as the JSON object that is the dataset's attribute ``scope``.

    ``scored`` has the number of observations of each scored variable. ``trials`` has the most trials in a row, and
    ``weights`` the least and the greatest weight, of those to which that applies. ``unscored`` lists the other observed
    variables, and ``potentials`` the unscored Potentials. ``restored`` lists the data that were taken
    from the user's fit, since the model held other values.
    """
    observations = problem.observations
    if problem.tests and problem.settings.criterion.mean_over is MeanOver.TEST_POINTS:
        test_density, _ = problem.tests(problem.contenders[0])[0]
        observations = test_density.observations
    scored = {item.name: item.size for item in observations.layout.entries}
    contents = problem.space.derived("contents", lambda: _contents(problem.space.candidates))
    return json.dumps({"scored": scored, **contents, "restored": problem.space.source.restored})


def _as_written(model: Model, name: str) -> str:
    """The user's name for an observed variable. PyMC adds a suffix to one that has missing values."""
    stem = name.removesuffix("_observed")
    return stem if f"{stem}_unobserved" in model.named_vars else name


def _contents(candidates: list[Candidate]) -> dict[str, Any]:
    """Collect the trials, weights, unscored variables and unscored Potentials of every structure of the model.

    Each structure is read at one of its candidates.
    """
    trials, weights = {}, {}
    unscored, potentials = [], []
    for candidate in {c.density: c for c in candidates}.values():
        terms = candidate.variant.terms
        with building():
            contents = Contents(terms, candidate.hyper)
            # The layout calls a partly imputed variable by the user's name for it.
            for name, item in zip(terms.pointwise, candidate.density.observations.layout.entries):
                if (most := contents.most_trials(name)) > 1:
                    trials[item.name] = most
                if (factors := contents.weights(name)) is not None:
                    weights[item.name] = [float(factors.min()), float(factors.max())]
            unscored += [
                _as_written(terms.model, rv.name) for rv in terms.model.observed_RVs if rv.name in terms.priors
            ]
            potentials += [x.name for x in terms.model.potentials if x.name in terms.priors]
    return {
        "trials": trials,
        "weights": weights,
        "unscored": list(dict.fromkeys(unscored)),
        "potentials": list(dict.fromkeys(potentials)),
    }
