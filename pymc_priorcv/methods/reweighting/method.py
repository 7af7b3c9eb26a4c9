"""Decide where to fit: cover the grid, repair heavy tails, then resolve the contenders.

Under ``reweight`` candidates that differ by a ratio of priors share a block of fits. Under
``refit`` each candidate is a block of its own.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import norm

from ...errors import listing
from ...model.candidate import Candidate
from ...model.density.domain import feasible_start
from ...model.graph.program import building
from ...model.holdout import TestSet
from ...model.space import Space
from ...numerics.pooling import normalise
from ...sampling.fit import State
from ...sampling.fitter import Fitter
from ...sampling.job import Arrays
from ...sampling.runner import Runner
from ...settings import Settings
from .modes import find_modes
from .pooled import LOOSEST, Block, Sample
from .scoring import Score, Scorer

#: The budget: anchors per block, and further fits at the candidates that could win.
MAX_ANCHORS, MAX_EXTRA = 16, 4
#: The contenders are resolved when no rival's expected gain over the best exceeds REGRET, and
#: differences within PLATEAU of the best have errors below PRECISION. All are in nats.
REGRET, PLATEAU, PRECISION = 0.001, 0.5, 0.05
#: Fits are planned on this many candidates of a block. The rest are scored when that is done.
_WORKING = 128
#: Anchors are placed with this margin, so that candidates stay served when more fits join the pool.
_MARGIN = 1.3
#: Modes are sought under this many candidates of a block, and under more once one of this mass is found.
_SEARCHED, _SEARCHED_AFTER_A_FIND, _FIND = 3, 24, 1e-7


class Engine:
    """Scores lists of candidates, keeping its fits from one list to the next."""

    def __init__(
        self,
        space: Space,
        settings: Settings,
        runner: Runner,
        test_set: Callable[[Candidate], TestSet] | None = None,
        repeats: int = 1,
    ) -> None:
        self.space, self.settings = space, settings
        blocks = len({self.block_name(c) for c in space.candidates})
        self.fitter = Fitter(space, settings, runner, repeats * (4 + 2 * blocks))
        self.scorer = Scorer(settings, lambda c: space.log_integral(c, settings.log_normalizer)[0], test_set)
        self.blocks: dict[str, Block] = {}
        self.refits = self.extra = 0
        self._members: dict[str, list[Candidate]] = {}
        self._working: dict[str, list[Candidate]] = {}
        self._contenders: set[str] = set()
        self._scores: dict[str, Score] = {}

    def block_name(self, candidate: Candidate) -> str:
        return candidate.key if self.settings.method == "refit" else candidate.block

    def block(self, candidate: Candidate) -> Block:
        name = self.block_name(candidate)
        if name not in self.blocks:
            start, blamed = feasible_start(candidate.density, candidate.theta)
            reason = f"the log-likelihood of {listing(blamed)} is NaN or infinite at every starting point tried"
            self.blocks[name] = Block(start, reason if start is None else "")
        return self.blocks[name]

    def adopt(self, candidate: Candidate, arrays: Arrays) -> str:
        """Use the user's fit as an anchor. Returns what is wrong with it, if anything."""
        block = self.block(candidate)
        problem = self.fitter.adopt(block, State(candidate), arrays).problem
        if problem:
            del block.tried[State(candidate).name]
        return problem

    def run(self, candidates: Sequence[Candidate], contenders: set[str]) -> dict[str, Score]:
        """Score distinct candidates, by key. Only those in ``contenders`` may win."""
        members: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            members.setdefault(self.block_name(candidate), []).append(candidate)
        if all(self.block(group[0]).blocked for group in members.values()):
            raise ValueError(
                f"No candidate can be fitted: {self.block(candidates[0]).blocked}. Correct the data or the "
                "likelihood, or set an initval."
            )
        self._members, self._contenders = members, contenders
        self._working = {name: _thinned(group, contenders) for name, group in members.items()}
        self._scores = {}
        unfitted = [g for g in members.values() if not self.block(g[0]).fits and not self.block(g[0]).blocked]
        self.fitter.fit(
            [(self.block(g[0]), State(g[len(g) // 2])) for g in unfitted if not self.block(g[0]).tried or len(g) == 1]
        )
        for round_ in range(3):
            made = len(self.fitter.made)
            self._plan()
            if round_ and len(self.fitter.made) == made:
                break
            for name, group in members.items():
                working = {c.key for c in self._working[name]}
                if rest := [c for c in group if c.key not in working]:
                    self._score(name, rest)
            if round_ == 2 or not self._promote():
                break
        return self._scores

    def _plan(self) -> None:
        for name in self._members:
            self._cover(name)
            self._refresh(name)
            # Scouts find mass that the weights cannot show, and control variates change the weights a little.
            while unserved := self._fittable(name, [c for c in self._working[name] if self._may_be_served(c)]):
                worst = min(unserved, key=lambda c: self._scores[c.key].diagnostics.get("ess", 0))
                self.fitter.fit([(self.blocks[name], State(worst))])
                self._refresh(name)
        if self.settings.target in ("loo", "iscv"):
            for name in sorted(self._members, key=lambda n: min(self._loss(c) for c in self._working[n])):
                self._repair(name)
        while self.settings.method != "refit" and (wanted := self._unresolved()[: MAX_EXTRA - self.extra]):
            self.extra += len(wanted)
            self.fitter.fit([(self.block(c), State(c)) for c in wanted])
            for name in dict.fromkeys(map(self.block_name, wanted)):
                self._refresh(name)
                if self.settings.target in ("loo", "iscv"):
                    self._repair(name)

    def _score(self, name: str, candidates: Sequence[Candidate]) -> None:
        self._scores.update(zip((c.key for c in candidates), self.scorer(name, self.blocks[name], candidates)))

    def _refresh(self, name: str) -> None:
        """Score a block's working candidates, unless its fits are as they were."""
        block, working = self.blocks[name], self._working[name]
        if block.scored != len(block.tried) + len(block.fits) or any(c.key not in self._scores for c in working):
            self._seek_modes(block, working, _SEARCHED)
            self._score(name, working)
            found = any(self._scores[c.key].in_modes > _FIND for c in working)
            if found and self._seek_modes(block, working, _SEARCHED_AFTER_A_FIND):
                self._score(name, working)
            block.scored = len(block.tried) + len(block.fits)
        if len(self._members) > 4:
            block.release()

    def _loss(self, candidate: Candidate) -> float:
        loss = self._scores[candidate.key].totals.get(self.settings.target, np.inf)
        return loss if np.isfinite(loss) else np.inf

    def _seek_modes(self, block: Block, working: list[Candidate], count: int) -> bool:
        """Search under candidates spread over the grid, one of each family, and from where bad chains ended."""
        spread = [working[i] for i in np.linspace(0, len(working) - 1, count).round().astype(int)]
        families = list({c.density: c for c in working}.values())[:_SEARCHED_AFTER_A_FIND]
        new = [c for c in dict.fromkeys(spread + families) if block.strays or c.key not in block.searched]
        if not new or not block.fits or block.sample is None:
            return False
        with building():
            searched = [(c, self.space.model(c)) for c in new]
        strays = np.reshape(block.strays[-16:], (-1, new[0].density.layout.size))
        rng = np.random.default_rng(self.settings.stream(1, len(block.searched), len(block.tried)))
        with np.errstate(all="ignore"):
            modes = find_modes(block.sample, searched, strays, rng)
        block.modes, block.strays = block.modes + modes, []
        block.searched |= {c.key for c in new}
        return bool(modes)

    def _may_be_served(self, candidate: Candidate) -> bool:
        """Whether an anchor could mend it. No chain can be relied on to cross between modes."""
        score = self._scores[candidate.key]
        return not score.covered and (score.in_modes < 0.5 or len(self.block(candidate).fits) < 4)

    def _fittable(self, name: str, candidates: list[Candidate]) -> list[Candidate]:
        """Those that have had no fit, while the block's budget of anchors lasts."""
        block = self.blocks[name]
        anchors = [problem for state, problem in block.tried.items() if state[1] is None]
        spent = block.blocked or len(anchors) >= MAX_ANCHORS or sum(map(bool, anchors)) >= 4
        return [] if spent else [c for c in candidates if State(c).name not in block.tried]

    def _cover(self, name: str) -> None:
        """Add an anchor at the worst-served candidate until all are served."""
        block = self.blocks[name]
        while untried := self._fittable(name, self._working[name]):
            if block.fits and block.sample:
                weights = block.sample.weights(untried)[0]
                covered, sizes, _ = block.sample.coverage(untried, weights, _MARGIN * self.scorer.draws)
                if covered.all():
                    return
                choice = untried[int(np.where(covered, np.inf, sizes).argmin())]
            else:
                choice = untried[-(len(block.tried) % 2)]
            self.fitter.fit([(block, State(choice))])

    def _repair(self, name: str) -> None:
        """Fit without each heavy-tailed unit, and at weights in between when that moves the posterior far.

        Rounds alternate between the candidate that leads and the one whose tail is worst. The first
        matters most, and the second's fit often serves all the rest.
        """
        block = self.blocks[name]
        for round_ in range(16):
            left = self.settings.max_refits - self.refits
            failed = [state[1] for state, problem in block.tried.items() if problem]
            needy: dict[int, list[Candidate]] = {}
            for candidate in sorted(self._working[name], key=self._loss):
                score = self._scores[candidate.key]
                # Beyond twice the budget, or behind a wall, no fits could make the candidate reliable.
                if len(score.heavy) <= 2 * left and not score.walls:
                    for unit in sorted(score.heavy, key=lambda i: -score.heavy[i]):
                        needy.setdefault(unit, []).append(candidate)
            states: list[State] = []
            for unit, candidates in needy.items():
                if round_ % 2:
                    candidates.sort(key=lambda c: -self._scores[c.key].heavy[unit])
                if failed.count(unit) < 2 and block.sample and len(states) < left:
                    wanted = (_leave_out_states(block.sample, c, unit) for c in candidates)
                    untried = ([state for state in group if state.name not in block.tried] for group in wanted)
                    states += next(filter(None, untried), [])
            if not states:
                return
            self.refits += len(states[:left])
            self.fitter.fit([(block, state) for state in states[:left]])
            self._refresh(name)

    def _unresolved(self) -> list[Candidate]:
        """Where further fits would most help to find the winner."""
        pool = [c for group in self._working.values() for c in group if c.key in self._contenders]
        trusted = [c for c in pool if not self._scores[c.key].problem]
        if not trusted:
            return []
        best = min(trusted, key=self._loss)
        top = self._scores[best.key]
        unserved = [
            c
            for c in pool
            if self._may_be_served(c)
            and self._loss(c) < self._loss(best) + 2
            and State(c).name not in self.block(c).tried
        ]
        if unserved:
            return [min(unserved, key=self._loss)]
        gaps = np.array([self._loss(c) - self._loss(best) for c in trusted])
        # Where a few weights stand out, still larger ones are missing, and the errors below are too small.
        stretched = [
            c
            for c, gap in zip(trusted, gaps)
            if gap < PLATEAU
            and self._scores[c.key].diagnostics["pareto_k"] > 0
            and State(c).name not in self.block(c).tried
        ]
        if stretched:
            return [min(stretched, key=lambda c: self._scores[c.key].diagnostics["ess"])]
        errors = np.array([self._scores[c.key].mcse(top) for c in trusted]) + 1e-12
        regret = errors * norm.pdf(gaps / errors) - gaps * norm.sf(gaps / errors)
        need = np.maximum(regret / REGRET, np.where(gaps < PLATEAU, errors / PRECISION, 0))
        thin = top.diagnostics["ess"] < 0.4 * self.scorer.draws and not top.diagnostics["fits"]
        if need.max() <= 1:
            wanted = [best] if thin else []
        else:
            wanted = [best, trusted[int(need.argmax())]] * (1 if need.max() < 2 else MAX_EXTRA // 2)
        return [c for c in wanted if not self.block(c).tried.get(State(c).name)]

    def _promote(self) -> bool:
        """Bring into the planning those of the other candidates that lead or lack support."""
        promoted = False
        for name, group in self._members.items():
            working = {c.key for c in self._working[name]}
            rest = sorted((c for c in group if c.key not in working), key=self._loss)
            doubted = [c for c in rest if self._scores[c.key].problem]
            leading = [c for c in rest[:1] if self._loss(c) < min(map(self._loss, self._working[name])) - REGRET]
            chosen = dict.fromkeys(leading + doubted[:: max(1, len(doubted) // 16)])
            self._working[name] += chosen
            promoted |= bool(chosen)
        return promoted


def _thinned(group: list[Candidate], contenders: set[str]) -> list[Candidate]:
    if len(group) <= _WORKING:
        return list(group)
    # Golden-ratio steps spread evenly, and do not fall in step with the rows of a product grid.
    picks = {0, len(group) - 1, *(np.arange(48) * 0.6180339887 % 1 * len(group)).astype(int).tolist()}
    others = [i for i, c in enumerate(group) if c.key not in contenders][:4]
    return [group[i] for i in sorted(picks | set(others))]


def _leave_out_states(sample: Sample, candidate: Candidate, unit: int) -> list[State]:
    """Fits that bridge to the leave-out fit on which a candidate rests, if the link is loose, or else its own."""
    log_weights, column = sample.log_weights([candidate])[0], sample.columns([unit])[0]
    whole, left = (sample.shares(normalise(logs)[0])[0] for logs in (log_weights, log_weights - column))
    far = sample.fits[int(left.argmax())].state
    if far.left_out != unit or far.kept or sample.looseness(left, whole) <= LOOSEST:
        return [State(candidate, unit)]
    each = np.eye(len(sample.fits))
    rungs = {fit.state.kept: k for k, fit in enumerate(sample.fits) if fit.state.name[:2] == far.name[:2]}
    steps, places = [*sorted(rungs), 1.0], np.array([*(each[rungs[kept]] for kept in sorted(rungs)), whole])
    gaps = sample.looseness(places[1:], places[:-1])
    # At a weight below this, the unit hardly moves the posterior from that without it.
    least = 1 / np.abs(np.median(sample.fits[rungs[0.0]].columns([unit])) - sample.high[unit]).clip(16, 1e7)
    wide = np.flatnonzero(gaps >= min(gaps.max(), LOOSEST / 3))
    return [
        State(far.candidate, unit, float(np.sqrt((steps[i] or min(least, steps[1] / 4)) * steps[i + 1]))) for i in wide
    ]
