"""Rough costs in seconds on one core, from sizes alone, so that the choice of method never depends on timing."""

from ... import policy
from ...conditionals.base import Solver
from ...problem import Problem


def most_nodes(solver: Solver, families: int) -> tuple[int, int]:
    """The most nodes for one family that time and memory allow: as a rule, and where sampling would come next.

    A lattice needs a least number, however slow.
    """
    size = len(solver.structure.outer)
    first = policy.FIRST_NODES[min(size, len(policy.FIRST_NODES)) - 1]
    in_time = max(16 * first, policy.NODE_SECONDS / solver.seconds[0] / families)
    in_memory, usual = policy.NODE_VALUES / solver.problem.width, min(policy.MAX_NODES, in_time)
    last_resort = max(
        usual, min(policy.MAX_NODES, policy.NODE_SECONDS / solver.seconds[0] / families) * policy.LAST_RESORT
    )
    return int(min(usual, in_memory)), int(min(last_resort, in_memory))


def most_draws(solver: Solver) -> int:
    """The most draws to solve at, where those are the nodes."""
    in_time = max(policy.FEWEST_DRAWN, policy.NODE_SECONDS / solver.seconds[0])
    return int(min(in_time, solver.problem.settings.total_draws, policy.NODE_VALUES / solver.problem.width))


def integration(solver: Solver, families: int) -> float:
    size, per_node = len(solver.structure.outer), solver.seconds[0]
    nodes = 3 * policy.FIRST_NODES[min(size, len(policy.FIRST_NODES)) - 1] + 30 * size if size else 1
    # Factors of terms that are not concave settle slowly, if at all.
    nodes *= 1 if solver.concave else 10
    problem = solver.problem
    test_sets = len(problem.tests(problem.rows[0])) if problem.tests else 0
    return families * (0.015 + 0.001 * test_sets + nodes * per_node) + 30 * size * (size + 4) * per_node


def sampling(problem: Problem, solver: Solver) -> float:
    """Compiling, anchors for each block, and a fit for each unit or fold that has a parameter nearly to itself."""
    units, settings = problem.observations.count, problem.settings
    refits = min(settings.max_refits, units * min(1, (2 * solver.size / units) ** 2)) * settings.target.leaves_out / 2
    if problem.scheme:
        shares = solver.size * (~problem.splits.trained).mean(1)
        refits += min(settings.max_refits, 2 * shares.clip(max=1).sum(), 4 * shares.sum() ** 0.5 + 10)
    fits = len({c.block for c in problem.candidates}) * (settings.anchors + refits)
    return 1 + min(fits, 1) + fits * (0.1 + settings.chains * (settings.draws + policy.TUNE) * 20 * solver.seconds[1])
