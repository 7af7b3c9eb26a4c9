"""Turn the rows of a grid into checked candidates."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pytensor.tensor as pt

from pymc_priorcv.core.errors import listing
from pymc_priorcv.core.grid import Row, is_kept, is_numeric
from pymc_priorcv.core.status import Reason, Status

from .candidate import Candidate, Variant, describe, share_densities
from .density.dependence import dependence_notes
from .density.domain import check_domain
from .density.normalizer import is_normalised, lacks_a_constant
from .density.observations import check_shapes, scored_names
from .density.own_steps import check_own_steps
from .density.splitting import Split
from .density.terms import Terms, build_terms
from .editing.clone import Edit, copy_model
from .editing.keys import Keys
from .editing.source import Source
from .graph.digests import digest
from .graph.precision import as_double
from .graph.rewrites import depends

T = TypeVar("T")


class Space:
    """Turns rows of a grid into candidates, building each structure once.

    ``data`` names data that will be replaced later, and so must stay inputs of the graphs.

    Attributes
    ----------
    candidates
        One for each row.
    current
        The model's own prior, if it can be compared with them.
    """

    def __init__(
        self,
        source: Source,
        rows: Sequence[Row],
        var_names: Sequence[str] | None = None,
        groups: Any = None,
        data: Mapping[str, np.ndarray] | None = None,
        split: Split = Split.SOLE,
    ) -> None:
        self.source, self.var_names, self._groups = source, var_names, groups
        self.data = {name: as_double(values) for name, values in (data or {}).items()}
        self.split: Split = Split.NONE if data else split
        self.warnings: list[str] = []
        self._derived: dict[Hashable, Any] = {}
        first = source.keys or Keys(source.build(rows[0]))
        scored_names(first, var_names)
        check_own_steps(first)
        check_shapes(first)
        groups, self.notes = source.column(groups), list(source.notes)
        current_row = self._current_row(list(rows[0]))
        every = list(rows) if current_row is None else [*rows, current_row]
        #: For each numeric key, its value in every row.
        self._arrays = self._numeric(every) if source.keys else {}
        #: The keys that become inputs of the graphs. Each value of any other key makes a variant.
        self._symbolic = [key for key in self._arrays if not (source.keys and source.keys.needs_constant(key))]

        made = self._candidates(every, groups)
        if len({c.density.observations.layout.size for c in made}) > 1 and self.split is not Split.NONE:
            # Joint terms of which only some can be split are compared whole.
            self.split = Split.NONE
            made = self._candidates(every, groups)
        self.candidates = made[: len(rows)]
        self.observations = made[0].density.observations
        self._check()
        self.current = None if current_row is None else self._if_usable(made[-1])

    def _candidates(self, rows: Sequence[Row], groups: Any) -> list[Candidate]:
        """Build a candidate for each row, with one variant for each distinct structure."""
        variants: dict[tuple, Variant] = {}
        variant_of_row, hypers = [], []
        for number, row in enumerate(rows):
            own = self._own(number)
            structure = self._structure(row)
            if structure not in variants:
                variants[structure] = Variant(self.terms(row, own))
            variant_of_row.append(variants[structure])
            hypers.append(tuple(own.values()))
        # Read backwards, each variant ends up with the values of its first row.
        examples = dict(zip(reversed(variant_of_row), reversed(hypers)))
        share_densities(examples, groups)
        return [Candidate.of(row, variant, own) for row, variant, own in zip(rows, variant_of_row, hypers)]

    def _structure(self, row: Row) -> tuple:
        """Return a key that is equal for rows that share a variant: their values that change the graphs themselves."""
        structure = []
        for key, value in row.items():
            unchanged = self.source.keys and is_kept(value)
            if key not in self._symbolic and not unchanged:
                structure.append((key, _token(value)))
        return tuple(structure)

    def with_rows(self, rows: Sequence[Row]) -> "Space":
        """Return a space of other priors for the same model. Its candidates can be scored beside this space's."""
        return Space(self.source, rows, self.var_names, self._groups, self.data, self.split)

    def beside(self, values: Row, families: Row | None = None) -> Candidate | None:
        """Return the first candidate with some values changed and some variables' priors replaced.

        The result is None if the model cannot be rebuilt with them. It shares that candidate's graphs if it can.
        """
        first, keys, families = self.candidates[0], self.source.keys, families or {}
        assert keys is not None
        values = {key: x for key, x in values.items() if keys.target(key).variable.name not in families}
        if not families and all(key in first.variant.terms.hypers for key in values):
            return replace(first.with_values(values), row=values)
        try:
            return self.with_rows([values | families]).candidates[0]
        except ValueError:
            return None

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the result of ``make``, which is computed once for each key.

        This is for what depends on the graphs alone, and so holds for all passes of a search or data sets of a study.
        """
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def _current_row(self, keys: list[str]) -> Row | None:
        """The model's own values of the keys. None if a function builds the models, and lacks a default for one."""
        values = {key: self.source.current(key) for key in keys}
        if self.source.keys:
            return {key: value for key, value in values.items() if value is not None}
        return None if any(value is None for value in values.values()) else values

    def _numeric(self, rows: list[Row]) -> dict[str, np.ndarray]:
        """Check each key of a PyMC model, and stack the values of those that are numeric."""
        keys = self.source.keys
        assert keys is not None
        arrays = {}
        seen: dict[tuple, str] = {}
        for key in rows[0]:
            target, values = keys.target(key), [row[key] for row in rows if key in row]
            place = (target.variable, target.path)
            if place in seen:
                raise ValueError(f"{key!r} and {seen[place]!r} are the same key. Keep one.")
            seen[place] = key
            if target.parameter is None and target.variable in keys.model.free_RVs:
                self.notes += keys.check_family(key, values)
            elif target.parameter is None and keys.is_observed(target.variable):
                raise ValueError(f"{key!r} is observed data, and scores on different data cannot be compared.")
            else:
                # The last row is the model's own value, which need not pass the checks of a grid.
                arrays[key] = keys.arrays(key, [row[key] for row in rows[:-1]], rows[-1].get(key))
                self.notes += keys.held_fixed(key, list(rows[0]))
                if key in keys.multiples:
                    self.notes.append(f"{key!r} is random, so its values are multiples of it.")
        return arrays

    def _own(self, number: int) -> dict[str, np.ndarray]:
        """Return the values of the graphs' inputs (hyperparameters and replaceable data) for the row at this index."""
        return {key: np.asarray(self._arrays[key][number]) for key in self._symbolic} | self.data

    def _edited(self, row: Row, own: Mapping[str, np.ndarray], symbolic: Sequence[str]) -> tuple[Any, dict]:
        """A private model with the row's prior, and the shared variables that hold the ``symbolic`` keys in it."""
        if self.source.keys is None:
            built = Keys(self.source.build(row))
            check_own_steps(built)
            return built.edit(own, symbolic) if own else (built.model, {})
        keys = self.source.keys
        fixed = {key: value for key, value in row.items() if key not in own}
        for key, value in fixed.items():
            if is_numeric(value):
                fixed[key] = keys.arrays(key, [value])[0, ...]
        try:
            return keys.edit(fixed | dict(own), symbolic)
        except (NotImplementedError, TypeError) as error:
            raise ValueError(
                f"The model cannot be rebuilt with {describe(row)} ({str(error).splitlines()[0]}). Put the value in "
                "a pm.Data that holds a float, or pass a function that builds the model."
            ) from error

    def terms(self, row: Row, own: Mapping[str, np.ndarray], change: Callable[[Any], None] | None = None) -> Terms:
        """Build the log-density graphs of the model with this row's prior.

        ``change`` may first put test data in the private copy of the model.
        """
        model, shared = self._edited(row, own, list(own))
        split = self.split
        if change:
            change(model)
            split = Split.NONE
        return build_terms(model, shared, scored_names(Keys(model), self.var_names), split)

    def model(self, candidate: Candidate) -> Any:
        """A plain PyMC model with the candidate's prior: a copy of the very model that was scored."""
        terms = candidate.variant.terms
        edits: dict[Any, Edit] = {}
        for old, value in zip(terms.shared, candidate.hyper):
            if old in terms.model.data_vars:
                new = type(old)(type=old.type, value=np.array(value, old.dtype), strict=False)
            else:
                new = pt.constant(np.array(value, old.dtype))
            edits[old] = lambda _, new=new: new  # type: ignore[misc]
        return copy_model(terms.model, edits)

    def _check(self) -> None:
        """Refuse candidates whose scores could not be compared, and note what a reader of the scores must know."""
        for density in dict.fromkeys(c.density for c in self.candidates):
            self._check_density([c for c in self.candidates if c.density is density])
        variants = list(dict.fromkeys(c.variant for c in self.candidates))
        if len({_data_digest(variant) for variant in variants}) > 1:
            raise ValueError("The candidates observe different data, so their scores cannot be compared.")
        for key in self.candidates[0].row:
            if not self._has_effect(key, variants):
                raise ValueError(
                    f"{key!r} has no effect on the model's density. Check that the model uses it, and that "
                    "no other key replaces the parameter that it feeds."
                )
        _check_constants(variants)
        self._note_likelihoods(variants)
        self.notes += dependence_notes(variants[0].terms, forecast=self.split is Split.SERIES)
        self._note_potentials(variants)

    def _check_density(self, candidates: list[Candidate]) -> None:
        """Refuse candidates of one density that have invalid hyperparameters or another number of observations."""
        density = candidates[0].density
        check_domain(density, [c.hyper for c in candidates], lambda i: describe(candidates[i].row))
        if density.observations.layout.size != self.observations.layout.size:
            raise ValueError(f"{describe(candidates[0].row)} changes the number of observations. Keep the data fixed.")

    def _note_potentials(self, variants: list[Variant]) -> None:
        """Warn of Potentials that may be likelihoods. One that holds a hyperparameter is plainly meant as a prior."""
        terms = variants[0].terms
        unscored = [x.name for x in terms.model.potentials if x.name in terms.priors]
        ambiguous = [name for name in unscored if not any(self._holds_hyperparameter(v, name) for v in variants)]
        if ambiguous:
            self.warnings.append(
                f"Counted as part of the prior: the Potential {listing(map(repr, ambiguous))}. If it is a "
                "likelihood, name it in var_names."
            )

    def _note_likelihoods(self, variants: list[Variant]) -> None:
        """Note likelihoods that may lack a constant. It is a warning if only some candidates may lack it."""
        for name in variants[0].terms.observed:
            models = [v.terms.model for v in variants if name in v.terms.observed]
            normalised = [is_normalised(model, model.named_vars[name]) for model in models]
            if all(normalised):
                continue
            message = (
                f"The likelihood of {name!r} is not known to integrate to one. If it leaves out a constant, "
                "so does every score that rests on it."
            )
            if any(normalised):
                self.warnings.append(message)
            else:
                self.notes.append(message)

    def _has_effect(self, key: str, variants: list[Variant]) -> bool:
        """Whether the key may change the model's density. It is false only if the key is known not to."""
        if key in self._symbolic:
            terms = [variant.terms for variant in variants]
            return any(depends([*t.priors.values(), *t.pointwise.values()], [t.hypers[key]]) for t in terms)
        if self.source.keys:
            return True
        # For an argument of a function that builds models, compare the candidates that differ in it alone.
        by_other_keys: dict[tuple, list[Candidate]] = {}
        for candidate in self.candidates:
            others = tuple(_token(value) for name, value in candidate.row.items() if name != key)
            by_other_keys.setdefault(others, []).append(candidate)
        comparisons = [group for group in by_other_keys.values() if len({_token(c.row[key]) for c in group}) > 1]
        if not comparisons:
            return True
        return any(len({c.key for c in group}) > 1 for group in comparisons)

    def _holds_hyperparameter(self, variant: Variant, name: str) -> bool:
        """Whether the prior term of this name depends on a hyperparameter."""
        inputs = [x for x in variant.density.hypers if x.name not in self.data]
        return name in variant.density.priors and depends([variant.density.priors[name]], inputs)

    def _if_usable(self, current: Candidate) -> Candidate | None:
        """Return the candidate for the model's own prior, or None if it cannot be compared with the others."""
        try:
            check_domain(current.density, [current.hyper], lambda _: "its current value")
            _check_constants([self.candidates[0].variant, current.variant])
        except ValueError as error:
            self.notes.append(f"The current prior is not compared. {error}")
            return None
        return current if _data_digest(current.variant) == _data_digest(self.candidates[0].variant) else None

    def log_integral(self, candidate: Candidate, given: Callable[[Row], float] | None) -> tuple[float, Status]:
        """The log of the integral of a candidate's prior, or NaN and the reason.

        ``given`` is the user's ``log_normalizer``. It cannot be asked about a current prior that lacks some keys.
        """
        if candidate.density.periodic.any():
            return math.nan, Reason.CIRCULAR()
        if given is None or len(candidate.row) < len(self.candidates[0].row):
            return candidate.variant.log_integral
        with np.errstate(all="ignore"):
            value = given(dict(candidate.row))
        if value is None or not np.isfinite(value):
            return math.nan, Reason.DECLARED_IMPROPER()
        return float(value), None


def _check_constants(variants: list[Variant]) -> None:
    """Refuse variants of which only some leave a normalising constant out of a likelihood.

    Such a constant cancels from the comparison only if every candidate lacks it.
    """
    lacking = set()
    for variant in variants:
        model = variant.terms.model
        lacking.add(tuple(name for name in variant.terms.observed if lacks_a_constant(model, model.named_vars[name])))
    if len(lacking) > 1:
        raise ValueError(
            f"PyMC's CAR and ICAR leave a constant out of the likelihood of {listing(map(repr, max(lacking)))}, and "
            "only some candidates use them, so the scores cannot be compared. Write it as an MvNormal."
        )


def _token(value: Any) -> Any:
    """Return a hashable key that is equal for grid values that are the same."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return value if isinstance(value, str | int | float | None) else ("object", id(value))


def _data_digest(variant: Variant) -> str:
    """Return a digest of the observed values that the variant scores."""
    terms = variant.terms
    return digest([values.astype(float) for values in terms.data(terms.hyper_values())])
