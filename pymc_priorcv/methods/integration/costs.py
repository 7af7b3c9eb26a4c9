"""Rough costs in seconds on one core, from sizes alone, so that the choice of method never depends on timing."""

from ... import policy
from ...model.problem import Problem
from .solver import Solver


def per_node(solver: Solver) -> float:
    """Forming and factorising the precision, for each round of updates, and the quadrature."""
    n, d, slots = solver.likelihood.size, solver.size, len(solver.predictor.probes)
    algebra = (
        2e-5
        + n * (1e-8 * slots**2 if solver.predictor.pattern else 1.5e-10 * d**2 + 5e-9 * d)
        + 5e-11 * d**3
        + 2e-8 * d**2
    )
    if solver.exact:
        return algebra + 1e-7 * n
    coarse, fine = (len(rule[0]) for rule in solver.likelihood.rules)
    return 5 * algebra + 2e-7 * coarse * len(solver.likelihood.loose) + 1e-7 * n * (fine + solver.witnesses)


def most_nodes(solver: Solver, families: int) -> int:
    """The most nodes for one family that time and memory allow. A lattice needs a least number, however slow."""
    size = len(solver.structure.outer)
    first = policy.FIRST_NODES[min(size, len(policy.FIRST_NODES)) - 1]
    in_time = max(16 * first, policy.NODE_SECONDS / per_node(solver) / families)
    return int(min(policy.MAX_NODES, in_time, policy.NODE_VALUES / solver.problem.observations.count))


def most_draws(solver: Solver) -> int:
    """The most draws to solve at, where those are the nodes."""
    in_time = max(policy.FEWEST_DRAWN, policy.NODE_SECONDS / per_node(solver))
    return int(
        min(in_time, solver.problem.settings.total_draws, policy.NODE_VALUES / solver.problem.observations.count)
    )


def integration(solver: Solver, families: int) -> float:
    size = len(solver.structure.outer)
    nodes = 3 * policy.FIRST_NODES[min(size, len(policy.FIRST_NODES)) - 1] + 30 * size if size else 1
    # Factors of terms that are not concave settle slowly, if at all.
    nodes *= 1 if solver.likelihood.concave else 10
    return families * (0.005 + nodes * per_node(solver)) + 30 * size * (size + 4) * per_node(solver)


def sampling(problem: Problem, solver: Solver) -> float:
    """Compiling, anchors for each block, and a leave-out fit for each unit that has a parameter nearly to itself."""
    n, units, settings = solver.likelihood.size, problem.observations.count, problem.settings
    step = 3e-6 + n * (3e-8 + 1e-9 * len(solver.predictor.probes)) + 1e-8 * solver.size
    refits = min(settings.max_refits, units * min(1, (2 * solver.size / units) ** 2)) * settings.target.leaves_out
    fits = len({c.block for c in problem.candidates}) * (5 + refits / 2)
    return 2 + fits * (0.1 + settings.chains * (settings.draws + policy.TUNE) * 20 * step)
