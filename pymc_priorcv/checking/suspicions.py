"""Look in the current draws for faults that no nearby scale would show: a bound that cuts off mass, or light tails.

Each sign of a fault suggests another prior for one variable. That is then scored, and only its score decides a finding.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.grid import KEPT, Axis, Grid, number_label
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing import distributions
from pymc_priorcv.model.editing.alternatives import Bound, bounds, can_replace, with_heavy_tails
from pymc_priorcv.model.editing.parameters import family_name, parameters
from pymc_priorcv.model.editing.scales import CheckedPriors
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import Program
from pymc_priorcv.model.graph.rewrites import as_tensors, is_random, placeholder, substitute, with_dims
from pymc_priorcv.model.space import Space

from .pulls import Pull
from .scales import Change, Variation

#: A draw is near a bound within this many posterior sds of it.
_NEAR = 0.5
#: Whether the likelihood is defined beyond a bound is tried at so many draws, and this share of the way to a new one.
_TRIED, _MOST_OF_THE_WAY = 20, 0.9
#: Log densities that differ by less than this are the same.
_ROUNDING = 1e-7
#: Fewer entries than this say nothing of tails. The tails of more are read from about so many values.
_FEWEST_ENTRIES, _TAIL_VALUES = 4, 200_000
#: Where a scale is learnt, a Student-t's is tried at these multiples of the Normal's.
_SCALES_OF_T = np.array([1, 0.8, 0.6, 0.45, 0.3])
#: Heavier tails are tried if this share of the draws favours them.
_FAVOURING = 0.1


@dataclass(frozen=True, eq=False)
class Alternative:
    """Another prior to try for one variable.

    ``rows`` has the current prior, and then the other one, if any. ``change`` says how that differs. If it moves a
    bound, ``end`` has that bound's side and its new value, which is None if it is removed.
    """

    name: str
    rows: Sequence[Candidate]
    change: Change | None = None
    remedy: str = ""
    end: tuple[str, np.ndarray | None] | None = None

    @property
    def needed(self) -> Sequence[Candidate]:
        return self.rows

    def variation(self) -> Variation:
        assert self.change is not None
        return Variation([0, 1], [self.change], self.remedy, f"{self.change.phrase.lower()} changes little")

    def grid(self) -> Grid:
        labels = [distributions.label(candidate.row[self.name]) for candidate in self.rows]
        return Grid([c.row for c in self.rows], [Axis(self.name, np.full(len(labels), np.nan), labels)])


class Suspicions:
    """Proposes moved bounds and heavier tails, from (draws, parameters) of the current posterior.

    It builds graphs, and so must be used inside ``building()``.
    """

    def __init__(self, space: Space, priors: CheckedPriors, sample: np.ndarray) -> None:
        assert space.source.keys is not None
        self.space, self.keys, self.priors, self.base = space, space.source.keys, priors, space.candidates[0]
        self.draws = dict(zip(self.keys.model.free_RVs, self.base.density.natural(sample, self.base.hyper)))
        self._priors = [rv for rv in self.draws if rv.name in priors.reaching]
        # The sign of a scale means nothing, so zero cuts nothing off.
        every = [
            b for rv in self._priors for b in bounds(self.keys, rv) if b.value.any() or rv.name not in priors.spreads
        ]
        self._crowded = [bound for bound in every if self._share_near(bound).max() > policy.NEAR_A_BOUND]

    def _share_near(self, bound: Bound) -> np.ndarray:
        """Return, for each entry of a bound's variable, the share of the draws that lie near the bound."""
        draws = self.draws[bound.rv]
        return (np.abs(draws - bound.value) <= _NEAR * draws.std(axis=0)).mean(axis=0)

    @property
    def crowded_at_zero(self) -> list[str]:
        """The variables with mass at a bound of zero."""
        return [bound.rv.name for bound in self._crowded if not bound.value.any()]

    def present(self, name: str) -> Candidate:
        """Return the current prior as a candidate whose row leaves this variable's prior as it is."""
        return replace(self.base, row={name: KEPT})

    def fills_its_range(self, name: str) -> bool:
        """Whether the data say so little of some entry that it comes near both of its bounds."""
        shares = [self._share_near(bound) for bound in bounds(self.keys, self.keys.model[name])]
        return len(shares) == 2 and bool((np.minimum(*shares) > policy.NEAR_A_BOUND).any())

    def of_bounds(self, pulls: Mapping[str, Pull], strong: Container[str]) -> Iterator[Alternative]:
        """Yield an alternative that moves a bound, for each bound that seems to cut off posterior mass.

        A bound of zero is often intended, as in a ``strong`` prior that says what the data cannot. It is questioned
        only where the likelihood still rises beyond it, or where the data outweigh the prior and leave the sign open.
        """
        for bound in self._crowded:
            name, share = bound.rv.name, self._share_near(bound)
            binds = share > policy.NEAR_A_BOUND
            if name in pulls and not bound.value.any():
                passes = pulls[name].passes(bound.value.max(), bound.outwards).reshape(binds.shape)
                binds &= passes if name in strong else passes | (share > policy.SIGN_IS_OPEN)
            if binds.any() and (released := self._released(bound, binds)):
                candidate, end = released
                where = f"{bound.side} bound" + (
                    f" of {number_label(bound.value.item())}" if bound.value.size == 1 else ""
                )
                change = Change(1, f"Moving its {where}", least_support=-np.inf)
                rows, remedy = [self.present(name), candidate], f"they lie beyond its {where}"
                yield Alternative(name, rows, change, remedy, end=(bound.side, end))

    def _released(self, bound: Bound, binds: np.ndarray) -> tuple[Candidate, np.ndarray | None] | None:
        """Return the candidate with the bound moved as far as the likelihood stays defined, and the new bound.

        It is None if the likelihood is undefined beyond the bound, which then belongs to the likelihood. It is also
        None if the posterior is symmetric in the variable's sign.
        """
        draws = {rv: values[:: max(1, len(values) // _TRIED)] for rv, values in self.draws.items()}
        inside = draws[bound.rv]
        for prior, end in bound.releases():
            beyond = 2 * bound.value - inside if end is None else bound.value + _MOST_OF_THE_WAY * (end - bound.value)
            if candidate := self.space.beside({}, {bound.rv.name: prior}):
                after = _log_posterior(candidate, draws | {bound.rv: np.where(binds, beyond, inside)})
                if np.isfinite(after).mean() > _MOST_OF_THE_WAY:
                    return None if _is_symmetric(candidate, draws, bound.rv, binds) else (candidate, end)
        return None

    def of_tails(self) -> Iterator[Alternative]:
        """Yield a Student-t alternative for each Normal prior with several entries whose draws favour heavy tails."""
        for rv in self._priors:
            is_eligible = family_name(rv) == "Normal" and self.draws[rv][0].size >= _FEWEST_ENTRIES
            if not (is_eligible and can_replace(self.keys, rv) and self._favours_heavy_tails(rv)):
                continue
            if candidate := self.space.beside({}, {rv.name: with_heavy_tails(rv)}):
                change = Change(1, "A Student-t in its place", least_support=policy.PULL)
                yield Alternative(rv.name, [self.present(rv.name), candidate], change, "its tails are too light")

    def _favours_heavy_tails(self, rv: Variable) -> bool:
        """Whether the standardised entries z of many draws have a log ratio Σ log t(z) - log φ(z) above a limit.

        A scale that is learnt would adapt to either shape, so each then gets the scale that suits it best.
        """
        count = max(_TRIED, _TAIL_VALUES // self.draws[rv][0].size)
        draws = {x: values[:: max(1, len(values) // count)] for x, values in self.draws.items()}
        named = parameters(rv)
        z = self._at_draws((rv - named["mu"].expression) / named["sigma"].expression, draws)
        scales = _SCALES_OF_T[:1]
        if rv.name in self.priors.indirect or is_random([named["sigma"].expression]):
            z, scales = z / np.sqrt(np.square(z).mean(axis=1, keepdims=True)), _SCALES_OF_T
        heavy = np.max([stats.t.logpdf(z, policy.HEAVY_TAILS, scale=scale).sum(axis=1) for scale in scales], axis=0)
        return bool(np.mean(heavy - stats.norm.logpdf(z).sum(axis=1) > policy.TAIL_EVIDENCE) > _FAVOURING)

    def _at_draws(self, expression: Variable, draws: Mapping[Variable, np.ndarray]) -> np.ndarray:
        """Evaluate an expression of the model's variables at each draw, as (draws, entries)."""
        inputs = {rv: placeholder(self.keys.start[rv]) for rv in self.keys.start}
        graphs = as_tensors(substitute([expression], {rv: _like(rv, x) for rv, x in inputs.items()}))
        data = [self.keys.start[rv] for rv in self.keys.model.observed_RVs]
        return join(Program(list(inputs.values()), graphs).map(list(draws.values()), data))


def _log_posterior(candidate: Candidate, draws: Mapping[Variable, np.ndarray]) -> np.ndarray:
    """Return a candidate's log posterior density as (draws,), at draws that are given on the variables' own scales."""
    with np.errstate(all="ignore"):
        points = candidate.density.unconstrained(join(list(draws.values())), candidate.hyper)
        return probing.log_posterior(candidate, points)


def _is_symmetric(candidate: Candidate, draws: dict[Variable, np.ndarray], rv: Variable, entries: np.ndarray) -> bool:
    """Whether the posterior is the same with these entries' signs changed, alone or together with another variable's.

    The first holds where only a square is used, and the second for a factor of a symmetric variable.
    """

    def mirrored(x: Variable) -> dict[Variable, np.ndarray]:
        return {x: np.where(entries if draws[x].shape == draws[rv].shape else True, -draws[x], draws[x])}

    before = _log_posterior(candidate, draws)
    after = (_log_posterior(candidate, draws | mirrored(rv) | mirrored(other)) for other in draws)
    return any(np.allclose(before, own, rtol=0, atol=_ROUNDING) for own in after)


def _like(rv: Variable, tensor: Variable) -> Variable:
    """Give a tensor the named dimensions of a random variable, if that has any."""
    return with_dims(tensor, getattr(rv.type, "dims", None))
