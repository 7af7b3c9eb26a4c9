"""The quantities of interest, as functions of points."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.aliases import Variable
from pymc_priorcv.core.errors import listing, unknown
from pymc_priorcv.core.settings import probability
from pymc_priorcv.numerics.summaries import STATISTICS

from . import probing
from .candidate import Candidate
from .density.joint import Density, chunks
from .density.offsets import offsets
from .editing.keys import Keys
from .editing.roles import imputed, terms_reached
from .editing.scales import has_hyperprior
from .graph.digests import digest
from .graph.program import building
from .graph.rewrites import depends, is_random
from .readers import Function, Reader
from .space import Space
from .unused import unused_entries

#: When the user names no quantities, each candidate's share of ``policy.UNASKED_ESTIMATES`` is raised to this many.
_FEWEST_UNASKED = 10
#: Under a vague prior a log can be so low that its variable would round to zero, and so no longer count as positive.
_LEAST_LOG = -300


class Quantities:
    """The scalars whose posterior is summarised under each candidate.

    ``asked`` is names of variables, ``{label: function or name}``, or None for the top-level parameters.
    ``candidates`` is how many candidates there will be. With ``informed``, the top-level parameters are only those
    that reach data. ``null`` is a number, or ``{label: number}``.

    A quantity with true and false values is a *claim*. ``claims`` adds some, and ``threshold`` is the probability that
    they need: a number, or ``{label: number}``.
    """

    def __init__(
        self,
        space: Space,
        asked: Any,
        candidates: int,
        informed: bool = False,
        null: Any = None,
        claims: Any = None,
        threshold: Any = None,
    ) -> None:
        #: Whether the user named any.
        self.are_named = asked is not None or claims is not None
        self.notes: list[str] = []
        #: Whether the user named the quantities, and no null value.
        self.lacks_null = asked is not None and null is None
        self._readers: dict[Density, Reader] = {}
        aliases = space.source.keys.aliases if space.source.keys else None
        self._keys = Keys(space.candidates[0].variant.terms.model, aliases)
        if asked is None:
            names = self._top_level(space, candidates, informed)
            self._wanted: dict[str, str | Function] = {name: name for name in names}
        else:
            self._wanted = self._checked(asked)
        claims = _checked_claims(claims, self._wanted)
        self._wanted |= claims
        readers = [self._reader(candidate) for candidate in space.candidates]
        if space.current is not None:
            readers.append(self._reader(space.current))
        #: Each scalar's label, and the name or label that it belongs to.
        self.owners = {label: owner for reader in readers for label, owner in reader.owners.items()}
        if informed and (unused := self._unused(space.candidates[0])):
            self.owners = {label: owner for label, owner in self.owners.items() if label not in unused}
            self.notes.append(f"estimates leaves out {listing(unused)}, on which no data depend.")
        if len(self.owners) > policy.MAX_QUANTITIES or len(self.owners) * candidates > policy.MAX_ESTIMATES:
            raise ValueError(
                f"{len(self.owners):,} quantities under {candidates:,} candidates exceed the limits: "
                f"{policy.MAX_QUANTITIES:,} quantities, and {policy.MAX_ESTIMATES:,} for the product. Ask for fewer, "
                "with a function that selects or averages."
            )
        #: (quantities,): the value of each that means no effect.
        self.null = _by_scalar("null", null, self.owners, 0, _finite_number)
        boolean = {label for reader in readers for label in reader.boolean}
        if numeric := [label for label in claims if label not in boolean]:
            raise TypeError(f"The claim {numeric[0]!r} must give true or false for each draw, as d['effect'] > 0 does.")
        #: (quantities,): whether each is a claim.
        self.is_claim = np.array([owner in boolean for owner in self.owners.values()], dtype=bool)
        of_claims = {label: owner for label, owner in self.owners.items() if owner in boolean}
        if threshold is not None and not of_claims:
            raise ValueError("threshold is the probability that a claim needs, and there is none. Pass claims.")
        #: (quantities,): the probability that each claim needs, and NaN for the others.
        self.threshold = np.full(len(self.owners), np.nan)
        self.threshold[self.is_claim] = _by_scalar("threshold", threshold, of_claims, policy.THRESHOLD, probability)
        self.null[self.is_claim] = 0

    def _unused(self, candidate: Candidate) -> list[str]:
        """Return the labels of those entries of the wanted variables on which no data depend."""
        labels, owners = [], self._reader(candidate).owners
        for owner, name in self._wanted.items():
            if isinstance(name, str) and len(entries := unused_entries(candidate, name)):
                own = [label for label in owners if owners[label] == owner]
                labels += [own[entry] for entry in entries]
        return labels

    def variables(self, candidate: Candidate) -> list[str]:
        """Return the names of the free variables from which the quantities are computed."""
        density, outputs = candidate.density, self._reader(candidate).program.outputs
        return [item.name for item, x in zip(density.natural_layout.entries, density.values) if depends(outputs, [x])]

    def without_intervals_of_claims(self, summary: np.ndarray) -> np.ndarray:
        """Return (..., quantities, statistics) summaries with NaN for the ends of a claim's interval."""
        return np.where(self.is_claim[:, None] & np.isin(STATISTICS, ("lower", "upper")), np.nan, summary)

    def _top_level(self, space: Space, candidates: int, informed: bool) -> list[str]:
        """Choose the default quantities: the free variables that have no hyperprior and are not non-centred offsets.

        If they have too many scalars in all, the largest are left out and a note says so.
        """
        terms = space.candidates[0].variant.terms
        model = terms.model
        left_out = imputed(model)
        if informed:
            left_out |= {rv.name for rv in model.free_RVs if not terms_reached(model, rv)}
        sizes = {item.name: item.size for item in terms.natural_layout.entries if item.name not in left_out}
        standard = offsets(terms)
        names = [name for name in sizes if name not in standard and not has_hyperprior(model, model.named_vars[name])]
        if not names:
            names = list(sizes)
        by_size = sorted(names, key=lambda name: sizes[name])
        running_totals = np.cumsum([sizes[name] for name in by_size])
        room = _room_unasked(candidates)
        too_large = [name for name, total in zip(by_size, running_totals) if total > room]
        if too_large:
            self.notes.append(f"estimates leaves out {listing(map(repr, too_large))}, for size. Name it in quantities.")
        return [name for name in names if name not in too_large]

    def _checked(self, asked: Any) -> dict[str, str | Function]:
        """Check the user's ``quantities``, and return by label each function or the model's name for each variable."""
        wanted = by_label(asked)
        model = self._keys.model
        options = [x.name for x in model.free_RVs + model.deterministics if not is_random([x], model.basic_RVs)]
        for label, name in wanted.items():
            if isinstance(name, str) and name not in options:
                variable = self._keys.named(name)
                if variable is None or variable.name not in options:
                    raise unknown("quantity", name, options)
                wanted[label] = variable.name
        return wanted

    def _reader(self, candidate: Candidate) -> Reader:
        if candidate.density not in self._readers:
            with building():
                self._readers[candidate.density] = Reader(candidate, self._wanted)
        return self._readers[candidate.density]

    def alike(self, candidates: Sequence[Candidate]) -> list[list[int]]:
        """Group the candidates' indices, so that in each group the quantities are the same functions of a point."""
        places: dict[tuple, list[int]] = {}
        for place, candidate in enumerate(candidates):
            relevant = [candidate.hyper[i] for i in self._reader(candidate).hyperparameters]
            places.setdefault((candidate.density, digest(relevant)), []).append(place)
        return list(places.values())

    def entries(self, candidate: Candidate, x: Sequence[Variable]) -> np.ndarray | None:
        """Return the index in a point of each quantity that is an entry of the variables ``x``, as (quantities,).

        The other quantities get -1. The result is None if any of those may depend on ``x``.
        """
        reader, density = self._reader(candidate), candidate.density
        graphs = dict(zip(reader.names, reader.program.outputs))
        has_functions = any(map(callable, reader.wanted.values()))
        if depends([graph for graph in graphs.values() if has_functions or graph not in x], x):
            return None
        places: dict[str, int] = {}
        for owner, name in reader.wanted.items():
            if isinstance(name, str) and graphs[name] in x:
                first = density.layout.slices[density.values.index(graphs[name])].start
                labels = [label for label, own in reader.owners.items() if own == owner]
                places |= {label: first + number for number, label in enumerate(labels)}
        return np.array([places.get(label, -1) for label in self.owners], dtype=int)

    def at(self, candidate: Candidate, points: np.ndarray) -> np.ndarray:
        """Evaluate the quantities at unconstrained points, as (points, quantities).

        NaN stands for a quantity that the candidate's model lacks, and for all at a point where a function raises.
        """
        reader = self._reader(candidate)
        values = np.full((len(points), len(self.owners)), np.nan)
        if not reader.owners:
            return values
        points = np.where(candidate.density.positive, np.maximum(points, _LEAST_LOG), points)
        column_of = {label: i for i, label in enumerate(self.owners)}
        columns = [column_of[label] for label in reader.owners if label in column_of]
        kept = [label in column_of for label in reader.owners]
        for part in chunks(len(points), reader.width):
            values[part, columns] = probing.guarded(lambda x: reader(x, candidate), points[part], len(kept))[:, kept]
        return values


def _room_unasked(candidates: int) -> int:
    """How many scalars are estimated when the user names none."""
    if candidates > policy.UNASKED_CANDIDATES:
        return 0
    return min(policy.MAX_QUANTITIES, max(policy.UNASKED_ESTIMATES // candidates, _FEWEST_UNASKED))


def _by_scalar(
    argument: str, given: Any, owners: Mapping[str, str], default: float, check: Callable[[str, Any], float]
) -> np.ndarray:
    """Return an argument's value for each scalar, from a number or ``{label: number}``.

    A scalar's own label prevails over that of its variable. Those that are not named get the ``default``.
    """
    if given is None:
        return np.full(len(owners), float(default))
    values = dict(given) if hasattr(given, "keys") else dict.fromkeys(owners, given)
    for label, value in values.items():
        if label not in owners and label not in owners.values():
            raise unknown(f"label in {argument}", label, dict.fromkeys([*owners.values(), *owners]))
        values[label] = check(argument, value)
    return np.array([values.get(label, values.get(owner, default)) for label, owner in owners.items()], dtype=float)


def _finite_number(argument: str, value: Any) -> float:
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "iuf" or not np.isfinite(number):
        raise ValueError(f"{argument} must be a finite number, or a dict from labels to such numbers; got {value!r}.")
    return float(number)


def _checked_claims(claims: Any, quantities: Mapping[str, object]) -> dict[str, Function]:
    """Check the user's ``claims``, and return them as a dict."""
    if claims is None:
        return {}
    if not (
        isinstance(claims, Mapping) and claims and all(isinstance(k, str) and callable(x) for k, x in claims.items())
    ):
        raise TypeError(
            "claims must be {label: function of the draws}, such as {'benefit': lambda d: d['effect'] > 0}."
        )
    if taken := [label for label in claims if label in quantities]:
        raise ValueError(f"{taken[0]!r} is the label of a quantity and of a claim. Give the claim another.")
    return dict(claims)


def by_label(asked: Any) -> dict[str, str | Function]:
    """The user's ``quantities`` as a dict. A name that comes with no label is its own."""
    if isinstance(asked, Mapping):
        pairs = list(asked.items())
    elif isinstance(asked, str) or not np.iterable(asked):
        pairs = [(asked, asked)]
    else:
        pairs = [(name, name) for name in asked]
    valid = all(isinstance(label, str) and (isinstance(x, str) or callable(x)) for label, x in pairs)
    if not pairs or not valid:
        raise TypeError("quantities must be names of variables, or a dict from labels to functions of the draws.")
    return dict(pairs)
