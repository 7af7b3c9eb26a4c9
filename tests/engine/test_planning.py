"""The planner and the choice of a winner, with no model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.criteria import Basis
from pymc_priorcv.core.goal import GAINS, RANKING, UNIT_SCORES
from pymc_priorcv.core.settings import Settings
from pymc_priorcv.core.status import Reason
from pymc_priorcv.engine.evaluator import winner
from pymc_priorcv.engine.planning import fits, work
from pymc_priorcv.engine.planning.planner import next_work, working_set
from pymc_priorcv.engine.planning.progress import Budget, FitProgress, LatticeProgress, Question
from pymc_priorcv.engine.planning.routes import Route, Shortfall, next_route
from pymc_priorcv.engine.points.draws.draws import FitNeeds
from pymc_priorcv.engine.points.lattices.coverage import NodeNeeds
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.sampling.fit import State
from pymc_priorcv.engine.sampling.history import Attempt, History, Purpose
from pymc_priorcv.engine.scoring.assessment import Score
from pymc_priorcv.engine.scoring.scores import Error
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.folds import Fold
from pymc_priorcv.numerics.folds.splits import Splits

CANDIDATES = [Candidate({"scale": i}, SimpleNamespace(), (), str(i), "block") for i in range(300)]
QUESTION = Question(contenders=frozenset(c.key for c in CANDIDATES))
AMPLE = Budget(fits=100, refits=100, extras=4)


def score(number, loss=0.0, error=0.0, ess=4000, **needs):
    needs = FitNeeds(**{"covered": True} | needs)
    status = None if needs.covered and not needs.heavy else Reason.OUT_OF_REACH()
    diagnostics = {"ess": ess, "pareto_k": np.nan}
    return Score(
        CANDIDATES[number], Error("block", np.array([error])), status, loss, needs=needs, diagnostics=diagnostics
    )


def history(states, purpose=Purpose.ANCHOR, fault=None, since=0):
    attempts = (Attempt(i, state, purpose, fault, SimpleNamespace(state=state)) for i, state in enumerate(states))
    return History(tuple(attempts), since)


def anchors(*numbers):
    return [State(CANDIDATES[number]) for number in numbers]


def without(number, unit):
    return State(CANDIDATES[number], Fold.without(unit))


def scored(*scores, fitted=(0,)):
    working = [s.candidate for s in scores]
    return FitProgress(working=working, scores=scores, history=history(anchors(*fitted)), assessed=True)


def test_draws_are_placed_then_weighed_then_scored_then_finished():
    group = FitProgress(working=CANDIDATES[:5], history=History())
    assert next_work(QUESTION, [group], AMPLE) == work.RunFits(anchors(2), Purpose.ANCHOR)
    group = replace(group, history=history(anchors(2)))
    assert next_work(QUESTION, [group], AMPLE) == work.Weigh([0])
    thin = replace(group, uncovered={CANDIDATES[0]: 30.0, CANDIDATES[4]: 9.0})
    assert next_work(QUESTION, [thin], AMPLE) == work.RunFits(anchors(4), Purpose.ANCHOR)
    assert next_work(QUESTION, [thin], replace(AMPLE, fits=0)) == work.Assess([0])
    group = scored(score(2), score(3, loss=9), fitted=[2])
    assert next_work(QUESTION, [group], AMPLE) == work.Finish([0])
    assert next_work(QUESTION, [replace(group, rest=[])], AMPLE) is None


def test_the_next_anchor_goes_to_the_worst_served_that_is_untried():
    scores = [score(0), *(score(i, ess=10 * i, covered=False) for i in (1, 2, 3))]
    assert next_work(QUESTION, [scored(*scores)], AMPLE).states == anchors(1)
    assert next_work(QUESTION, [scored(*scores, fitted=[0, 1])], AMPLE).states == anchors(2)


def test_each_pass_has_its_own_budget():
    spent = anchors(*range(policy.MAX_ANCHORS))
    assert not fits.unanchored(history(spent), CANDIDATES)
    assert fits.unanchored(history(spent, since=len(spent)), CANDIDATES) == CANDIDATES[len(spent) :]


def test_repairs_keep_to_the_budget_and_give_up_on_a_unit():
    scores = [score(0, 1.0, heavy={3: 2.0}), score(1, 0.0, heavy={3: 0.8, 5: 0.9})]
    assert next_work(QUESTION, [scored(*scores)], replace(AMPLE, refits=1)).states == [without(1, 5)]
    assert fits.leave_out_fits(History(), scores, 9, worst_first=True) == [without(1, 5), without(0, 3)]
    failed = history([without(8, 5), without(9, 5)], fault=Reason.SAMPLER_FAILED())
    assert fits.leave_out_fits(failed, scores, 9, worst_first=False) == [without(1, 3)]


def test_no_unit_is_refitted_for_a_criterion_that_leaves_none_out():
    group = scored(score(0, heavy={3: 2.0}))
    assert next_work(replace(QUESTION, basis=Basis.POSTERIOR), [group], AMPLE) == work.Finish([0])


def test_nested_folds_are_fitted_a_few_at_a_time():
    splits = Splits(np.tri(8, 9, dtype=bool), np.arange(8), np.arange(1, 9))
    question = replace(QUESTION, basis=Basis.FOLDS, splits=splits)
    asked = next_work(question, [scored(score(0, unreached=range(8)))], AMPLE)
    assert [state.fold.dropped for state in asked.states] == [tuple(range(1, 9)), tuple(range(5, 9))]


def test_further_fits_go_only_where_the_winner_is_in_doubt():
    assert not fits.break_ties(QUESTION, [scored(score(0), score(1, 30, error=1))], AMPLE)
    close = scored(score(0), score(1, 0.01, error=0.1), score(2, 30, error=1))
    assert set(next_work(QUESTION, [close], AMPLE).states) == set(anchors(0, 1))
    assert not fits.break_ties(QUESTION, [close], replace(AMPLE, extras=0))
    assert not fits.break_ties(Question(), [close], AMPLE)


def on_lattices(noise, thinnest=100.0, counts=(128, 128), **needs):
    own = Score(CANDIDATES[0], Error("", np.zeros(1)), None, 0.0, {}, np.array(noise), NodeNeeds(thinnest, **needs))
    return LatticeProgress(working=CANDIDATES[:1], scores=[own], dimensions=2, counts=counts, most=1024, utmost=8192)


def test_lattices_cover_then_follow_ridges_then_double():
    thin = on_lattices([0.1, 0], thinnest=3, basis=Basis.LEAVE_OUT, column=7, ridge_hints={5: 4.0})
    assert next_work(QUESTION, [thin], AMPLE) == work.AddLattice(0, CANDIDATES[0], Basis.LEAVE_OUT, 7)
    hinted = on_lattices([0.1, 0], ridge_hints={5: 4.0})
    assert next_work(QUESTION, [hinted], AMPLE) == work.FollowRidge(0, [(5, CANDIDATES[0])])
    assert next_work(QUESTION, [on_lattices([0.001, 0.1])], AMPLE) == work.DoubleLattices(0, [1])
    assert next_work(QUESTION, [on_lattices([0.001, 0.001])], AMPLE) == work.Finish([0])


def test_the_place_with_most_unsampled_mass_is_covered_once():
    group = on_lattices([0.1, 0], unsampled={3: 0.7, 5: 40.0})
    assert next_work(QUESTION, [group], AMPLE) == work.CoverUnsampled(0, 5, CANDIDATES[0], 40.0)
    assert next_work(QUESTION, [replace(group, followed=frozenset({3, 5}))], AMPLE) == work.DoubleLattices(0, [0])


def test_past_their_budget_lattices_double_only_to_save_a_score():
    def asked(error):
        return type(next_work(QUESTION, [on_lattices([error], counts=[1024])], AMPLE))

    assert [asked(0.1), asked(0.2), asked(5)] == [work.Finish, work.DoubleLattices, work.Finish]


def test_a_large_grid_is_planned_on_a_sample_which_the_leader_joins():
    working = working_set(CANDIDATES, always=[CANDIDATES[7]])
    assert len(working) < 60 and {CANDIDATES[0], CANDIDATES[7], CANDIDATES[-1]} <= set(working)
    group = replace(scored(score(0)), rest=[score(1, 5), score(2, -1), score(3, 7, covered=False)])
    assert next_work(QUESTION, [group], AMPLE) == work.Promote(0, [CANDIDATES[2], CANDIDATES[3]])


def test_the_winner_is_trusted_and_in_the_grid():
    nats, yes = np.array([3.0, 1.0, 2.0, 0.0]), np.ones(4, bool)
    assert winner(nats, np.array([1, 0, 1, 1], bool), np.arange(4) < 3) == 2
    assert winner(nats, ~yes, np.arange(4) < 3) == 1
    assert winner(nats, yes, yes, head_start=3.5) == 0


CHECK = Question(current="0")


def in_a_check(number, loss, at_hard_unit=0.0, **needs):
    return replace(score(number, loss, distance=0.1, **needs), pointwise=np.array([loss - at_hard_unit, at_hard_unit]))


def test_a_check_mends_a_hard_unit_only_while_a_gain_is_in_doubt():
    current = in_a_check(0, 10, heavy={1: 0.9})
    close, far_behind = in_a_check(1, 10.1, 0.05, heavy={1: 0.9}), in_a_check(2, 40, 3, heavy={1: 0.9})
    assert next_work(CHECK, [scored(current, close, far_behind)], AMPLE) == work.Finish([0])
    in_doubt = scored(current, in_a_check(1, 8.5, -1, heavy={1: 0.9}))
    assert next_work(CHECK, [in_doubt], AMPLE) == work.RunFits([without(0, 1)], Purpose.REPAIR)
    assert next_work(replace(CHECK, integrates_own=True), [in_doubt], AMPLE) == work.IntegrateOwn(0, [1])


def test_a_check_makes_one_further_fit_where_it_is_wanted():
    question, scores = replace(CHECK, wanted=frozenset("1")), (in_a_check(0, 10), in_a_check(1, 10))
    assert next_work(question, [scored(*scores)], AMPLE) == work.RunFits(anchors(1), Purpose.EXTRA)
    assert next_work(question, [scored(*scores, fitted=[0, 1])], AMPLE) == work.Finish([0])


def routes_for(goal, lack, **settings):
    problem = Problem(None, Settings(goal=goal, integrates_own=True, **settings), [])
    routes = [None]
    while route := next_route(problem, routes[-1], lack):
        routes.append(route)
    return routes[1:]


def test_routes_go_from_the_cheapest_and_only_where_they_may_help():
    for goal in (RANKING, GAINS, UNIT_SCORES):
        assert routes_for(goal, Shortfall()) == [Route.ANY_METHOD]
    assert routes_for(GAINS, Shortfall(), warm_start=True) == [Route.DRAWS, Route.OWN_PARAMETERS, Route.ANY_METHOD]
    assert routes_for(GAINS, Shortfall(anchors=2), warm_start=True) == [Route.DRAWS, Route.ANY_METHOD]
    assert routes_for(UNIT_SCORES, Shortfall(), warm_start=True) == [Route.OWN_PARAMETERS]
    assert routes_for(UNIT_SCORES, Shortfall(refits=3, is_imprecise=True), warm_start=True) == list(Route)[1:5]
