"""Approximate costs in seconds on one core, from sizes alone, so that the choice of method never depends on timing.

A *solve* integrates the inner parameters out at one value of the outer ones. A *family* is the candidates that differ
only in the prior of the outer parameters, and so share their solves.
"""

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.engine.conditionals.base import Conditional
from pymc_priorcv.engine.planning.lattices import first_nodes
from pymc_priorcv.engine.problem import Problem

#: However slow its solves, a family may have this many times the nodes of a first lattice.
_LEAST_GROWTH = 16
#: A family usually ends with this many times the nodes of a first lattice. Finding a mode takes about this many
#: rounds of Newton's method.
_USUAL_GROWTH, _NEWTON_ROUNDS = 3, 30
#: Where terms are not concave, factors settle this many times more slowly, if at all.
_UNSETTLED = 10
#: Seconds besides the solves: for each family, and for each of its sets of held-out data.
_PER_FAMILY, _PER_TEST_SET = 0.015, 0.001
#: Families share lattices while their first nodes take so many seconds to solve. Beyond that little is saved, and
#: one that needs more nodes would have them solved for all.
_SHARED_SECONDS = 0.05
#: Seconds for each family that shares its lattices, without estimates.
_PER_NEIGHBOUR = 0.0005
#: Seconds to set sampling up, to compile the sampler, and to start a fit; and the leapfrog steps of an iteration.
_SETUP, _COMPILING, _PER_FIT, _LEAPFROGS = 1, 1, 0.1, 20
#: Seconds to compile the sampler with empty caches, as after a user's first fit.
_FIRST_COMPILING = 10


def most_nodes(conditional: Conditional, families: int) -> tuple[int, int]:
    """Return two limits on one family's nodes, from time and memory: the usual one, and the last before sampling."""
    in_time = policy.NODE_SECONDS / conditional.costs.solve / families
    in_memory = policy.NODE_VALUES / conditional.problem.width
    usual = min(policy.MAX_NODES, max(in_time, _LEAST_GROWTH * first_nodes(len(conditional.outer))))
    last_resort = max(usual, policy.LAST_RESORT * min(policy.MAX_NODES, in_time))
    return int(min(usual, in_memory)), int(min(last_resort, in_memory))


def most_neighbours(conditional: Conditional) -> int:
    """Return the largest number of families that may share their lattices."""
    costs, nodes = conditional.costs, first_nodes(len(conditional.outer)) if len(conditional.outer) else 1
    return max(1, int(_SHARED_SECONDS * costs.overhead / (nodes * costs.solve)))


def most_draws(conditional: Conditional) -> int:
    """Return the largest number of draws at which to solve, where draws take the place of lattice nodes."""
    problem = conditional.problem
    in_time = max(policy.FEWEST_DRAWN, policy.NODE_SECONDS / conditional.costs.solve)
    return int(min(in_time, problem.settings.total_draws, policy.NODE_VALUES / problem.width))


def integration(conditional: Conditional, families: int) -> float:
    """Estimate the seconds that integration takes: one search for the modes, then each family's mode and nodes."""
    problem, costs, size = conditional.problem, conditional.costs, len(conditional.outer)
    solves = _USUAL_GROWTH * first_nodes(size) + _NEWTON_ROUNDS * size if size else 1
    if not costs.settles:
        solves *= _UNSETTLED
    test_sets = len(problem.tests(problem.contenders[0])) if problem.tests else 0
    search = _NEWTON_ROUNDS * size * (size + 4) * costs.solve
    together = most_neighbours(conditional) if conditional.solves_families_together else 1
    handling = _PER_NEIGHBOUR + (_PER_FAMILY + _PER_TEST_SET * test_sets) / together
    return search + families * (handling + solves * costs.solve)


def sampling(problem: Problem, conditional: Conditional) -> float:
    """Estimate the seconds that sampling takes.

    That covers compiling, each block's fits to all the data, and a fit for each unit or fold that has a parameter
    nearly to itself.
    """
    settings = problem.settings
    fits = len({c.block for c in problem.candidates}) * (settings.anchors + _refits(problem, len(conditional.inner)))
    leapfrogs = (settings.total_draws + settings.chains * policy.TUNE) * _LEAPFROGS
    compiling = _FIRST_COMPILING if settings.warm_start else _COMPILING
    return _SETUP + compiling * min(fits, 1) + fits * (_PER_FIT + leapfrogs * conditional.costs.leapfrog)


def _refits(problem: Problem, parameters: int) -> float:
    """Estimate the number of fits to part of the data, from the leverage of what is left out.

    A unit's mean leverage is parameters / units, and its fit is half as long as one to all the data. A fold's leverage
    is its share of the parameters. Among many folds one's fit can be reweighted to others, so that the number of fits
    grows only as a square root.
    """
    units, settings, refits = problem.observations.count, problem.settings, 0.0
    if settings.target.leaves_out:
        share_in_need = min(1, (2 * parameters / units) ** 2)
        refits += min(settings.max_refits, units * share_in_need) / 2
    if problem.scheme:
        leverages = parameters * (~problem.splits.trained).mean(axis=1)
        refits += min(settings.max_refits, 2 * leverages.clip(max=1).sum(), 10 + 4 * np.sqrt(leverages.sum()))
    return refits
