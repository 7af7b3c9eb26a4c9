"""Score one prior by the cheapest way that is accurate, and keep what its predictions need."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pymc_priorcv.core import policy
from pymc_priorcv.core.errors import counted, listing
from pymc_priorcv.core.grid import Grid
from pymc_priorcv.core.settings import Stream
from pymc_priorcv.engine.problem import Problem
from pymc_priorcv.engine.scoring import units
from pymc_priorcv.engine.scoring.quantities import summaries
from pymc_priorcv.engine.scoring.scores import Column
from pymc_priorcv.engine.scoring.units import UnitScores
from pymc_priorcv.engine.sweep import Sweep
from pymc_priorcv.numerics.summaries import STATISTICS

from . import influence, tables
from .own_units import OwnUnits
from .predictions import Predictor
from .records import design, unit_of_observations
from .samples import Samples
from .tested import described

#: About so many posterior draws are used to tell whether an observation has only one possible value.
_TRIAL_POINTS = 8
#: The quantity that moves most is sought among so many.
_LEADING = 2


class Validator:
    """Scores each unit under one prior, and computes its predictions and influence on request.

    ``data`` is laid out as a sweep of one candidate, with more variables on each unit. Making one only checks the
    request, and :meth:`run` does the work.
    """

    found: UnitScores
    progressbar: bool

    def __init__(self, sweep: Sweep, problem: Problem, back_transform: Any = None) -> None:
        self.sweep, self.problem, [self.candidate] = sweep, problem, problem.contenders
        self.predictor = Predictor(problem, self.candidate)
        self._own_units = OwnUnits(back_transform, self.candidate.variant.terms.model, self.predictor.variables)
        values = self.predictor.values
        self._observed = self._own_units(values, values["observed"].to_numpy(float)[None])[0]
        slopes = self._own_units.slopes(values) if self._own_units.functions else np.ones(len(values))
        self._signs = np.where(slopes < 0, -1, 1)
        log_slopes = np.log(np.abs(np.where(values["is_mass"] == 1, 1, slopes)))
        #: (observations,): what each one's log density loses in the data's own units.
        self._log_jacobians = np.bincount(
            values["observation"].to_numpy(int), log_slopes, problem.observations.layout.size
        )

    def run(self, progressbar: bool, more_draws: bool = False) -> None:
        """Score the units. With ``more_draws``, do so again by integration or with a further fit, if that is better."""
        sweep, problem, target = self.sweep, self.problem, self.problem.settings.target
        if more_draws:
            problem = replace(
                problem, settings=replace(problem.settings, warm_start=False), wanted=frozenset([self.candidate.key])
            )
        self.progressbar = progressbar
        with sweep.store.runner.showing(progressbar):
            scores, found = sweep.evaluator.unit_scores(problem)
        if more_draws and found.badness >= self.found.badness:
            return
        vars(self).pop("_samples", None)
        unit_of = unit_of_observations(problem)
        is_tested = unit_of >= 0
        found = replace(
            found, elpd=found.elpd - np.bincount(unit_of[is_tested], self._log_jacobians[is_tested], len(found.elpd))
        )
        self.found, self.reliable = found, found.reliable
        status = None if found.reliable.all() else scores.columns[target].status[0]
        column = Column(-found.elpd.sum(keepdims=True), [status], [scores.first.error], -found.elpd[None])
        details = scores.details.drop_dims("quantity", errors="ignore").drop_vars("ci_prob", errors="ignore")
        scores = replace(scores, columns={target: column}, details=details)
        data, self.notes, self.doubts = sweep.finish(problem, scores, Grid([{}], []))

        by_unit = {
            "unit_size": np.bincount(unit_of[unit_of >= 0], minlength=len(found.reliable)),
            "unit_mcse": found.mcse,
            "unit_reliable": found.reliable,
            "unit_variable": self._variable_of_units(),
            "how": found.how,
        }
        self.data = data.assign({name: ("unit", values) for name, values in by_unit.items()})
        self.data["training_loss"] = self.data["training_loss"] + self._log_jacobians.sum()
        self.data.attrs |= {
            "level_mcse": found.total_error,
            "own_units": listing(map(repr, self._own_units.functions)) if self._own_units.functions else "",
        }
        if len(doubted := self.data["unit"].to_numpy()[~found.reliable]):
            self.doubts.append(
                f"{len(doubted):,} of {counted(len(found.reliable), 'score')} cannot be trusted ({listing(doubted)}): "
                f"{status}."
            )

    def _variable_of_units(self) -> np.ndarray:
        """Return the name of each unit's variable, or "" for a unit that spans several, as (units,)."""
        layout, unit_of = self.problem.observations.layout, unit_of_observations(self.problem)
        result, seen = np.full(units.count(self.problem), "", dtype=object), np.zeros(units.count(self.problem), bool)
        for item, span in zip(layout.entries, layout.slices):
            own = np.setdiff1d(unit_of[span], [-1])
            result[own], seen[own] = np.where(seen[own], "", item.name), True
        return result

    @cached_property
    def _samples(self) -> list[Samples]:
        """The held-out draws: one ``Samples`` for each set of posteriors from which some scores were taken.

        Units may be divided among several sets, but folds never are. The list is empty if no score is reliable.
        """
        result = []
        for posteriors, own in self.found.sources if self.reliable.any() else ():
            # The first scores had no need of the quantities.
            posteriors.problem = self.problem
            result.append(Samples(posteriors, None if own.all() else own))
        return result

    @property
    def seconds_to_draw(self) -> float:
        """About how long it takes to draw anew the held-out posteriors that no weights reach."""
        with np.errstate(all="ignore"):
            return sum(samples.seconds_to_draw for samples in self._samples)

    @property
    def has_data(self) -> bool:
        return bool(self.predictor.variables)

    @property
    def size(self) -> int:
        """The number of observed values, or of their tests if that is larger."""
        values = sum(int(np.prod(variable.shape)) for variable in self.predictor.variables)
        return max(1, values, len(self.predictor.cells))

    def design(self) -> xr.Dataset:
        """Return the observations and their folds, with each observed ``value`` in the data's own units."""
        values = self.predictor.values
        variables = {
            "value": self._observed,
            "is_mass": values["is_mass"].to_numpy(float),
            "of": values["observation"].to_numpy(int),
        }
        return design(self.problem).assign({name: ("entry", own) for name, own in variables.items()})

    @np.errstate(all="ignore")
    def estimates(self) -> xr.Dataset:
        """Summarise each quantity under all the data."""
        assert self.problem.quantities is not None
        owners = self.problem.quantities.owners
        whole = np.full((len(owners), len(STATISTICS)), np.nan)
        if owners and self.found.sources and self.reliable.any():
            posteriors, _ = self.found.sources[0]
            posteriors.problem = self.problem
            [whole] = summaries(posteriors)
        coords = {"quantity": np.array(list(owners), dtype=object), "statistic": np.array(STATISTICS, dtype=object)}
        return xr.Dataset({"whole": (["quantity", "statistic"], whole)}, coords)

    def pareto_k(self) -> xr.Dataset:
        return xr.Dataset({"pareto_k": ("unit", self.found.pareto_k)})

    @np.errstate(all="ignore")
    def _predicted(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (count, cells) held-out predictions, and as (cells,) whether they can be trusted."""
        rng = np.random.default_rng(self.problem.settings.stream(Stream.PREDICTIONS))
        parts = (part for samples in self._samples for part in samples.parts())
        draws, trusted = self.predictor.predict(parts, count, rng)
        return self._own_units(self.predictor.cells, draws), trusted & self.reliable[
            unit_of_observations(self.problem)[self.predictor.cells["observation"]]
        ]

    def predictions(self, count: int) -> xr.Dataset:
        """Return ``count`` held-out draws of each scored variable, with NaN for those that cannot be trusted.

        The attribute ``missing`` is the number of tests whose draws are NaN.
        """
        if not self.has_data:
            raise ValueError("Only Potentials are scored, and they have no values to draw. Use table or elpd().")
        if count * (size := self.size) > policy.MAX_PREDICTED:
            raise ValueError(
                f"{count:,} draws of {size:,} values exceed the limit of {policy.MAX_PREDICTED:,} for the product. "
                f"Pass draws={policy.MAX_PREDICTED // size} or fewer."
            )
        draws, trusted = self._predicted(count)
        draws[:, ~(trusted & self.predictor.joint)] = np.nan
        return self.predictor.as_dataset(draws).assign_attrs(missing=int(np.isnan(draws).any(axis=0).sum()))

    def tests(self) -> xr.Dataset:
        """Summarise each held-out prediction for the scores and plots, as a dataset along ``cell``.

        If there are too many values to draw, the summaries are NaN.
        """
        enough = int(np.clip(policy.SCORED_VALUES // self.size, policy.FEWEST_SCORED_DRAWS, policy.SCORED_DRAWS))
        cells, count = self.predictor.cells, min(enough, policy.MAX_PREDICTED // self.size)
        draws, trusted = np.full((2, len(cells)), np.nan), np.ones(len(cells), bool)
        if count >= policy.FEWEST_SCORED_DRAWS:
            draws, trusted = self._predicted(count)
        samples = self._samples[0].draws if self._samples else self.candidate.density.start[None]
        with np.errstate(all="ignore"):
            rows = self.predictor.values.reset_index().merge(cells[["variable", "place"]], how="right")["index"]
            points = samples[:: max(1, len(samples) // _TRIAL_POINTS)]
            frame = described(self.predictor, draws, points, self._observed[rows], self._signs[rows])
        if self.problem.scheme and self.problem.scheme.ahead is not None:
            tests = cells["test"].to_numpy(int)
            frame = frame.assign(ahead=self.problem.scheme.ahead[tests], test=tests, elpd=self._elpd_of_tests()[tests])
        if count < policy.FEWEST_SCORED_DRAWS:
            frame["obstacle"] = f"it has over {policy.MAX_PREDICTED // policy.FEWEST_SCORED_DRAWS:,} values to predict"
        names = np.array([variable.name for variable in self.predictor.variables], dtype=object)
        frame = frame.assign(
            trusted=trusted,
            unit=unit_of_observations(self.problem)[cells["observation"].to_numpy(int)],
            place=cells["place"].to_numpy(int),
            variable=names[cells["variable"].to_numpy(int)],
        )
        return xr.Dataset({name: ("cell", own.to_numpy()) for name, own in frame.items()}, attrs={"draws": count})

    def _elpd_of_tests(self) -> np.ndarray:
        """Return each test's log predictive density under its fold, as (tests,)."""
        splits = self.problem.splits
        if not self.found.sources:
            return np.full(len(splits.tested), np.nan)
        [log_means] = self.found.sources[0][0].folds.values
        return log_means[splits.count :] - log_means[splits.fold_of] - self._log_jacobians[splits.tested]

    @property
    def influence_rows(self) -> int:
        """The number of rows of the table of influence: held-out posteriors times quantities."""
        assert self.problem.quantities is not None
        return len(self._posterior_labels) * len(self.problem.quantities.owners)

    @cached_property
    def _posterior_labels(self) -> list[str]:
        """A label for each held-out posterior: its unit, its fold's number, or the first time that it forecasts."""
        scheme = self.problem.scheme
        if scheme is None:
            return list(self.problem.observations.labels)
        if scheme.times is None:
            return [f"fold {number}" for number in range(scheme.splits.count)]
        unit_of = units.unit_of_tests(self.problem)
        tested = (unit_of[scheme.splits.fold_of == fold] for fold in range(scheme.splits.count))
        firsts = (str(scheme.times[own[scheme.clusters[own].argmin()]]) for own in tested)
        return [f"from {time.removesuffix('.0').removesuffix('T00:00:00')} on" for time in firsts]

    @np.errstate(all="ignore")
    def leading_influence(self) -> xr.Dataset:
        """Return :meth:`influence` for the few quantities that plain importance weights show to move most."""
        assert self.problem.quantities is not None
        owners = list(self.problem.quantities.owners.values())
        if len(owners) <= _LEADING or not self._samples:
            return self.influence()
        moves = influence.rough_moves(self._samples[0])
        return self.influence(np.sort(tables.in_order_of_interest(owners, moves, self._samples[0].count)[:_LEADING]))

    @np.errstate(all="ignore")
    def influence(self, chosen: np.ndarray | slice = slice(None)) -> xr.Dataset:
        """Summarise the ``chosen`` quantities under all the data (``whole``), and without each unit (``without``)."""
        if self.influence_rows > policy.MAX_INFLUENCE:
            raise ValueError(
                f"The influence of every unit on every quantity has {self.influence_rows:,} rows, and the limit is "
                f"{policy.MAX_INFLUENCE:,}. Name fewer quantities, or leave out groups."
            )
        assert self.problem.quantities is not None
        names, owners = np.array(list(self.problem.quantities.owners.items()), dtype=object).reshape(-1, 2)[chosen].T
        labels = {"unit": self._posterior_labels, "quantity": list(names)}
        without = np.full((*map(len, labels.values()), len(STATISTICS)), np.nan)
        whole = without[0].copy()
        if self._samples and self.influence_rows:
            whole, without = influence.summaries(self._samples[0], chosen)
            for samples in self._samples[1:]:
                without[samples.wanted] = influence.summaries(samples, chosen)[1][samples.wanted]
            doubted = ~self.reliable
            if self.problem.scheme:
                doubted = self.problem.splits.fold_of[doubted[units.unit_of_tests(self.problem)]]
            without[doubted] = np.nan
        coords = {name: np.array(own, dtype=object) for name, own in (labels | {"statistic": STATISTICS}).items()}
        variables = {
            "whole": (["quantity", "statistic"], whole),
            "without": (["unit", "quantity", "statistic"], without),
            "owner": ("quantity", owners),
        }
        return xr.Dataset(variables, coords, {"ci_prob": self.problem.settings.ci_prob})
