"""Choose the next route to try, from a problem's goal and from what the scores so far lack.

Routes go from the cheapest to the most costly. Along each one, ``planner`` picks the pieces of work.
"""

from dataclasses import dataclass, replace
from enum import IntEnum, auto

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Need
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.scoring.scores import Scores


class Route(IntEnum):
    """A way to get scores, as a method with a budget. The members are in order of cost."""

    #: Reweight the draws that are at hand.
    DRAWS = auto()
    #: Reweight them, with each hard unit's own parameters integrated out.
    OWN_PARAMETERS = auto()
    #: Integrate numerically, if that costs less than the fits that it saves.
    INTEGRATION = auto()
    #: Make one fit without each hard unit.
    REFITS = auto()
    #: Make the fits without hard units, and also the fits that link them to the rest.
    LINKED_REFITS = auto()
    #: Try each method that ``method=`` allows, integration first, until one judges every contender.
    ANY_METHOD = auto()


@dataclass(frozen=True)
class Shortfall:
    """What the scores so far lack.

    Attributes
    ----------
    refits
        The number of fits to part of the data that might make the untrusted units reliable.
    is_imprecise
        Whether some error is larger than is wanted.
    anchors
        The number of candidates that the draws at hand are not expected to reach.
    """

    refits: int = 0
    is_imprecise: bool = False
    anchors: int = 0


def next_route(problem: Problem, last: Route | None, lack: Shortfall) -> Route | None:
    """Return the cheapest route after the ``last`` one that may help, or None."""
    dearer = (route for route in Route if last is None or route > last)
    return next((route for route in dearer if _may_help(route, problem, lack)), None)


def _may_help(route: Route, problem: Problem, lack: Shortfall) -> bool:
    """Whether a route suits the problem's goal and settings, and could supply what the scores lack."""
    settings, goal = problem.settings, problem.goal
    # A threshold is often cleared by the draws at hand alone. A unit's score is often precise enough from them.
    for_gains = settings.warm_start and goal.has_threshold and settings.method in ("auto", "reweight")
    for_units = settings.warm_start and goal.wants_each_unit and settings.automatic
    match route:
        case Route.DRAWS:
            return for_gains
        case Route.OWN_PARAMETERS:
            return for_units or (for_gains and settings.integrates_own and not lack.anchors)
        case Route.INTEGRATION:
            return for_units and lack.is_imprecise
        case Route.REFITS:
            return for_units and 0 < lack.refits < settings.max_refits
        case Route.LINKED_REFITS:
            return for_units and lack.refits > 0
    return not for_units


def along(route: Route, problem: Problem, lack: Shortfall) -> Problem:
    """Return the problem with its method and its budget of fits set for this route."""
    settings = problem.settings
    match route:
        case Route.DRAWS:
            settings = replace(settings, method="reweight", max_fits=0, integrates_own=False)
        case Route.OWN_PARAMETERS:
            settings = replace(settings, method="reweight", max_fits=0)
        case Route.INTEGRATION | Route.REFITS:
            settings = replace(settings, max_refits=min(settings.max_refits, lack.refits))
    return replace(problem, settings=settings)


def without_new_fits(problem: Problem) -> Problem:
    """Return the problem with no new fits allowed: it reweights any draws at hand, and else integrates."""
    settings = problem.settings.by_sampling() if problem.settings.warm_start else problem.settings
    return replace(problem, settings=replace(settings, max_fits=0))


def unjudged(problem: Problem, scores: Scores, need: Need) -> int:
    """Count the contenders whose score or needed estimates are in doubt, so that another method is worth trying."""
    settings, details = problem.settings, scores.details
    criterion = settings.target if need is Need.POSTERIOR else settings.columns_with(need)[0]
    doubted = ~scores.columns[criterion].trusted & problem.predicts
    if problem.goal.has_threshold and details.attrs.get("method") != "integrate" and "gain_mcse" in details:
        doubted &= np.isinf(details["gain_mcse"].to_numpy())
    if problem.goal.compares_with_current and "approximation" in details:
        # This goal is mainly about the estimates, so a lattice's own error in prediction is let stand.
        doubted &= details["approximation"].to_numpy() > policy.LARGE_CORRECTION
    if problem.needed_statistic and "estimate" in details:
        of_claims, of_others = (details["estimate"].sel(statistic=x) for x in ("mean", problem.needed_statistic))
        doubted |= of_others.where(details["threshold"].isnull(), of_claims).isnull().any("quantity").to_numpy()
    required = np.array([candidate.key not in problem.optional for candidate in problem.candidates])
    return int((doubted & required & problem.contending).sum())
