"""All that a check has found, with no model: what its summary, report and file are made from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields

import xarray as xr

from pymc_priorcv.output.view import View

from .findings import Finding, Kind

#: The fields that a file keeps as JSON, as they are.
_PLAIN = ("untested", "indirect", "notes", "priors", "provenance")


@dataclass(frozen=True)
class Record:
    """The results of a finished check, as plain data.

    Attributes
    ----------
    findings
        By key: conflicts first, by their evidence, and then the others by falling shift.
    scenarios
        The estimates under each scenario, and under the priors alone.
    overall
        The dataset of one round, which says what was scored and how.
    untested, indirect
        By name: why a prior or a hyperparameter is not varied, or the priors that set its scale and are checked in its
        place.
    priors
        A line for each, as it would be written.
    provenance
        The ``seed``, and the ``versions`` of the packages, in words.
    """

    findings: Mapping[str, Finding]
    scenarios: xr.Dataset
    overall: xr.Dataset
    untested: Mapping[str, str]
    indirect: Mapping[str, Sequence[str]]
    notes: Sequence[str]
    priors: Sequence[str]
    provenance: Mapping[str, str]

    @property
    def view(self) -> View:
        return View(self.overall)

    def of_kind(self, kind: Kind) -> dict[str, Finding]:
        return {key: found for key, found in self.findings.items() if found.kind is kind}

    def untested_by_reason(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name, why in self.untested.items():
            groups.setdefault(why, []).append(name)
        return groups

    def as_dataset(self) -> xr.Dataset:
        """Return the dataset of scenarios, with every other field but ``overall`` as JSON in its attributes."""
        findings = {key: asdict(found) for key, found in self.findings.items()}
        texts = {name: json.dumps(getattr(self, name)) for name in _PLAIN}
        return self.scenarios.assign_attrs(texts, findings=json.dumps(findings, default=lambda kind: kind.value))

    @classmethod
    def of_dataset(cls, data: xr.Dataset, overall: xr.Dataset) -> "Record":
        """Rebuild a record from the result of :meth:`as_dataset`, whose JSON attributes are removed in place."""
        findings = {}
        for key, own in json.loads(data.attrs.pop("findings")).items():
            kept = {field.name: own[field.name] for field in fields(Finding) if field.name in own}
            kept |= {"kind": Kind(own["kind"]), "rivals": list(map(Kind, own["rivals"]))}
            findings[key] = Finding(**kept)
        return cls(findings, data, overall, **{name: json.loads(data.attrs.pop(name)) for name in _PLAIN})
