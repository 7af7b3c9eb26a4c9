"""End a check with its record, and keep what is needed for the parts that are computed on request."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

import numpy as np
import xarray as xr

from pymc_priorcv.engine.sweep import Sweep
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.writing import described
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.implied import implied

from .audit import Audit
from .findings import ordered
from .layout import PENDING, Role, rows_with
from .record import Record
from .scenarios import Scenarios

_PACKAGES = ("pymc_priorcv", "pymc", "pytensor", "nutpie", "arviz", "numpy", "scipy")


@dataclass(frozen=True)
class LiveCheck:
    """The models and fits of a check, kept to compute on request its tipping points, "all weak" and full sweeps."""

    audit: Audit
    scenarios: Scenarios
    progressbar: bool

    def finish(self, seed: str, notes: Sequence[str]) -> tuple[Record, list[str]]:
        """End the audit, and return its record and the doubts in its notes that deserve a warning."""
        audit, data = self.audit, self._dataset()
        overall, remarks, doubts = audit.finish()
        # Each scenario says itself why it lacks estimates.
        remarks = [note for note in remarks if not note.startswith("Some estimates")]
        by_design = {note for own in audit.ranges for note in audit.keys.held_fixed(own.key, [])}
        doubts += [*filter(None, [data.attrs["fault_of_fit"]]), *_unjudged(data, Role.CURRENT, Role.ASKED)]
        with building():
            priors = described(audit.keys.model).splitlines()
        record = Record(
            findings=ordered(audit.findings()),
            scenarios=data,
            overall=overall,
            untested=audit.untested | audit.priors.unvaried,
            indirect=audit.priors.indirect,
            notes=[*doubts, *(note for note in remarks if note not in by_design), *notes, *_unjudged(data, Role.WEAK)],
            priors=priors,
            provenance={"seed": seed, "versions": ", ".join(f"{name} {version(name)}" for name in _PACKAGES)},
        )
        return record, doubts

    def _dataset(self) -> xr.Dataset:
        """Return the scenarios as they stand, with what is known of the user's fit."""
        audit, data = self.audit, self.scenarios.dataset(with_evidence=True)
        fault = audit.rounds.fault_of(audit.sweep.given) if audit.sweep.given else ""
        methods = dict.fromkeys(own.scores.details.attrs.get("method", "") for own in self.scenarios.sources().values())
        attrs: dict[str, object] = {
            "not_weakened": ", ".join(audit.weak.kept),
            "fault_of_fit": fault,
            "methods": " ".join(methods),
        }
        attrs |= {"from_a_fit": int(bool(audit.sweep.given)), "is_complete": 0}
        return data.assign(implied=xr.full_like(data["estimate"][0], np.nan).drop_vars("scenario")).assign_attrs(attrs)

    def with_weak(self, record: Record) -> Record:
        """Score "all weak" if that has waited, and return the record with it."""
        if "stopped" in record.overall.attrs or not self.scenarios.weak_is_pending:
            return record
        with self._working() as stops:
            self.scenarios.score_weak(fits=not self.audit.is_limited)
        return self._updated(record, self._dataset(), stops)

    def completed(self, record: Record) -> Record:
        """Score "all weak", search for tipping points, draw from the priors, and return the record with all that.

        The record of a check that was stopped is returned as it is.
        """
        if "stopped" in record.overall.attrs:
            return record
        audit, problem = self.audit, self.audit.sweep.problem
        with self._working() as stops:
            self.scenarios.score_weak(fits=not audit.is_limited)
            self.scenarios.search_all(fits=not audit.is_limited)
        data = self._dataset().assign_attrs(is_complete=1)
        if audit.sample is not None and problem.quantities:
            summary = implied(audit.base, audit.keys.model, problem.quantities, audit.sample, problem.settings.ci_prob)
            data["implied"][:] = summary
        return self._updated(record, data, stops)

    def searched_along(self, record: Record, key: str) -> Record:
        """Search for every quantity's tipping point along one key, and return the record with those scenarios."""
        self.scenarios.add_range(key)
        with self._working() as stops:
            self.scenarios.search([key], fits=not self.audit.is_limited)
        data = self._dataset().assign(implied=record.scenarios["implied"])
        record = replace(record, untested={name: why for name, why in record.untested.items() if name != key})
        return self._updated(record, data.assign_attrs(is_complete=record.scenarios.attrs["is_complete"]), stops)

    @contextlib.contextmanager
    def _working(self) -> Iterator[list[str]]:
        """Show the progress of some further work, and fill the list that is yielded with any warnings on it."""
        sweep, stops = self.audit.sweep, list[str]()
        with sweep.store.runner.showing(self.progressbar):
            yield stops
        stops += [*sweep.store.runner.clock.warnings(), *sweep.store.runner.warnings()]
        sweep.release()

    def _updated(self, record: Record, data: xr.Dataset, stops: Sequence[str]) -> Record:
        """Return the record with new scenarios, and with the findings, which further work may have corrected."""
        fault = [data.attrs["fault_of_fit"]] if not record.scenarios.attrs["fault_of_fit"] else []
        notes = dict.fromkeys([*filter(None, fault), *record.notes, *stops, *_unjudged(data, Role.WEAK)])
        return replace(record, findings=ordered(self.audit.findings()), scenarios=data, notes=list(notes))

    def sweep_so_far(self, key: str, notes: Sequence[str]) -> tuple[xr.Dataset, list[str]]:
        """Return the dataset and notes of one key's sweep as they stand, with no further work."""
        data, own = self.audit.sweep_so_far(self.audit.trials_by_key()[key][0])
        return data, list(dict.fromkeys([*notes, *own]))

    def sweep_along(self, key: str, notes: Sequence[str]) -> tuple[xr.Dataset, list[str], Sweep, Sequence[Candidate]]:
        """Complete one key's sweep, and return the arguments that make a ``PriorSelection`` of it."""
        trial = self.audit.trials_by_key()[key][0]
        data, own = self.audit.sweep_along(trial, self.progressbar)
        return data, list(dict.fromkeys([*notes, *own])), self.audit.sweep, self.audit.outcomes[trial].rows


def _unjudged(data: xr.Dataset, *roles: Role) -> list[str]:
    """Return a note for each scenario of these roles that lacks estimates, unless it has yet to be scored."""
    rows = rows_with(data, *roles)
    problems = zip(data["scenario"].values[rows], data["problem"].values[rows])
    return [f"The scenario {name!r} lacks estimates: {why}." for name, why in problems if why and why != PENDING]
