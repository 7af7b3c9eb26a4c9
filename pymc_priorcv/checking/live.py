"""End a check with its record, and keep what is needed for the parts that are computed on request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

import xarray as xr

from pymc_priorcv.engine.sweep import Sweep
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.editing.writing import described
from pymc_priorcv.model.graph.program import building

from . import conclusions
from .audit import Audit
from .conclusions import PENDING, Role
from .findings import ordered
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
        audit, data = self.audit, self.scenarios.dataset()
        overall, remarks, doubts = audit.finish()
        by_design = {note for own in audit.ranges for note in audit.keys.held_fixed(own.scale.key, [])}
        doubts += _unjudged(data, Role.ASKED)
        with building():
            priors = described(audit.keys.model).splitlines()
        record = Record(
            findings=ordered(audit.findings()),
            scenarios=data,
            overall=overall,
            untested=audit.untested,
            indirect=audit.priors.indirect,
            notes=[*doubts, *(note for note in remarks if note not in by_design), *notes, *_unjudged(data, Role.WEAK)],
            priors=priors,
            provenance={"seed": seed, "versions": ", ".join(f"{name} {version(name)}" for name in _PACKAGES)},
        )
        return record, doubts

    def completed(self, record: Record) -> Record:
        """Score "all weak", search for tipping points, and return the record with them.

        The record of a check that was stopped is returned as it is.
        """
        sweep = self.audit.sweep
        if "stopped" in record.overall.attrs:
            return record
        with sweep.store.runner.showing(self.progressbar):
            self.scenarios.complete(fits=not self.audit.is_limited)
        stops = [*sweep.store.runner.clock.warnings(), *sweep.store.runner.warnings()]
        sweep.release()
        data = self.scenarios.dataset()
        notes = dict.fromkeys([*record.notes, *stops, *_unjudged(data, Role.WEAK)])
        return replace(record, scenarios=data, notes=list(notes))

    def sweep_so_far(self, key: str, notes: Sequence[str]) -> tuple[xr.Dataset, list[str]]:
        """Return the dataset and notes of one key's sweep as they stand, with no further work."""
        data, own = self.audit.sweep_so_far(self.audit.trials_by_key()[key][0])
        return data, list(dict.fromkeys([*notes, *own]))

    def sweep_along(self, key: str, notes: Sequence[str]) -> tuple[xr.Dataset, list[str], Sweep, Sequence[Candidate]]:
        """Complete one key's sweep, and return the arguments that make a ``PriorSelection`` of it."""
        trial = self.audit.trials_by_key()[key][0]
        data, own = self.audit.sweep_along(trial, self.progressbar)
        return data, list(dict.fromkeys([*notes, *own])), self.audit.sweep, self.audit.outcomes[trial].rows


def _unjudged(data: xr.Dataset, role: Role) -> list[str]:
    """Return a note for each scenario of this role that lacks estimates, unless it has yet to be scored."""
    rows = conclusions.rows_with(data, role)
    problems = zip(data["scenario"].values[rows], data["problem"].values[rows])
    return [f"The scenario {name!r} lacks estimates: {why}." for name, why in problems if why and why != PENDING]
