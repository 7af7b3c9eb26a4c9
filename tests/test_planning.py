"""The planner and the choice of a winner, with no sampling."""

from types import SimpleNamespace

import numpy as np
from pymc_priorcv.methods.reweighting import planning
from pymc_priorcv.methods.reweighting.scoring import Score

from pymc_priorcv import policy
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.folds import Fold
from pymc_priorcv.questions.evaluation import winner
from pymc_priorcv.sampling.fit import State
from pymc_priorcv.sampling.history import Attempt, History, Purpose
from pymc_priorcv.scoring.scores import Error
from pymc_priorcv.status import Reason

CANDIDATES = [Candidate({"scale": i}, SimpleNamespace(), (), str(i), "block") for i in range(40)]


def score(number, loss=0.0, error=0.0, ess=4000, **fields):
    diagnostics = {"ess": ess, "pareto_k": np.nan, "fits": 0}
    fields = {"covered": True, "diagnostics": diagnostics} | fields
    return Score(CANDIDATES[number], Error("block", np.array([error])), loss=loss, **fields)


def history(states, purpose=Purpose.ANCHOR, fault=None, since=0):
    return History(tuple(Attempt(i, state, purpose, fault) for i, state in enumerate(states)), since)


def own_fit(candidate, unit):
    return [State(candidate, Fold.without(unit))]


def test_the_next_anchor_goes_to_the_worst_served_that_is_untried():
    scores = [score(0), *(score(i, ess=10 * i, covered=False) for i in (1, 2, 3))]
    assert planning.worst_served(History(), scores) == [State(CANDIDATES[1])]
    assert planning.worst_served(history([State(CANDIDATES[1])]), scores) == [State(CANDIDATES[2])]


def test_each_pass_has_its_own_budget():
    spent = [State(c) for c in CANDIDATES[: policy.MAX_ANCHORS]]
    assert not planning.fittable(history(spent), CANDIDATES)
    assert planning.fittable(history(spent, since=len(spent)), CANDIDATES) == CANDIDATES[len(spent) :]


def test_repairs_keep_to_the_budget_and_give_up_on_a_unit():
    scores = [score(0, 1.0, heavy={3: 2.0}), score(1, 0.0, heavy={3: 0.8, 5: 0.9})]
    assert planning.repairs(History(), scores, 1, False, own_fit) == own_fit(CANDIDATES[1], 5)
    assert planning.repairs(History(), scores, 9, True, own_fit)[1:] == own_fit(CANDIDATES[0], 3)
    failed = history([*own_fit(CANDIDATES[8], 5), *own_fit(CANDIDATES[9], 5)], fault=Reason.SAMPLER_FAILED())
    assert planning.repairs(failed, scores, 9, False, own_fit) == own_fit(CANDIDATES[1], 3)


def test_further_fits_go_only_where_the_winner_is_in_doubt():
    histories = {"block": History()}
    assert not planning.tie_breakers(histories, [score(0), score(1, 30, error=1)], 4000)
    close = planning.tie_breakers(histories, [score(0), score(1, 0.01, error=0.1), score(2, 30, error=1)], 4000)
    assert set(close) == {State(CANDIDATES[0]), State(CANDIDATES[1])}


def test_the_winner_is_trusted_and_in_the_grid():
    nats, yes = np.array([3.0, 1.0, 2.0, 0.0]), np.ones(4, bool)
    assert winner(nats, np.array([1, 0, 1, 1], bool), np.arange(4) < 3) == 2
    assert winner(nats, ~yes, np.arange(4) < 3) == 1
    assert winner(nats, yes, yes, head_start=3.5) == 0
