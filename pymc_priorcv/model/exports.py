"""Hand a chosen prior back, as code or as another package's priors, only if it builds the model that was scored."""

import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_priorcv.core.aliases import Model
from pymc_priorcv.upstream.pymc import set_dims

from .density.comparison import difference
from .editing import writing
from .editing.bambi_models import Priors
from .editing.clone import copy_model, grafted
from .editing.keys import Keys


def code(chosen: Model, names: Sequence[str], original: Model) -> writing.Text:
    """Return lines of code that give these variables and data of the user's ``original`` their form in ``chosen``."""
    text = writing.code(chosen, names)
    _verify("code()", lambda: _pasted(text, chosen, names, original), chosen, names)
    return text


def model_config(chosen: Model, names: Sequence[str], config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``config``, with pymc-extras' ``Prior`` objects for these variables as they are in ``chosen``."""
    new = writing.model_config(chosen, names, config)
    _verify("model_config", lambda: _configured(new, chosen, names), chosen, names, "Use code() or best_model.")
    return new


def bambi_priors(chosen: Model, changes: Mapping[tuple[str, str | None], Any], priors: Priors) -> dict[str, Any]:
    """Bambi's ``priors`` argument for ``chosen``, which has the ``changes`` by (variable, parameter)."""
    new = priors.changed(chosen, changes)
    names = [name for name, _ in changes]
    _verify("bambi_priors", lambda: priors.rebuilt(new), chosen, names, priors.alternative(names))
    return new


def _verify(
    export: str, build: Callable[[], Model], chosen: Model, names: Sequence[str], alternative: str = "Use best_model."
) -> None:
    """Build a model from an export, as its user would, and refuse the export unless that is the chosen model."""
    refusal = f"{export} cannot give the model that was scored"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user has seen those of their own model.
            cause = difference(build(), chosen, names)
    except Exception as error:  # Other packages build it, and may raise anything.
        first_line = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(
            f"{refusal}: building it fails ({type(error).__name__}: {first_line}). {alternative}"
        ) from error
    if cause:
        raise ValueError(f"{refusal}: {cause}. {alternative}")


def _empty_like(model: Model) -> Model:
    """A model with the same dimensions, and no variables."""
    empty = pm.Model(model=None)
    # A length may be the shape of the very variable that is to be replaced.
    keys = Keys(model)
    set_dims(empty, model.coords, {dim: pt.constant(keys.value(x)) for dim, x in model.dim_lengths.items()})
    return empty


def _pasted(text: str, chosen: Model, names: Sequence[str], original: Model) -> Model:
    """Run the code in ``text``, and return a copy of ``chosen`` with the variables and data that it defines.

    The text is the library's own. A user's names are in it only as quoted strings or plain identifiers.
    """
    host = copy_model(chosen)
    scratch = _empty_like(host)
    for data in copy_model(original).data_vars:
        if data.name in names:
            scratch.register_data_var(data)
    kept = {name: x for name, x in host.named_vars.items() if name not in names}
    variables = _Variables(scratch, kept)
    # Python reads each identifier in this normal form.
    namespace = {unicodedata.normalize("NFKC", name): x for name, x in (kept | scratch.named_vars).items()}
    namespace |= {"__builtins__": {}, "pm": pm, "np": np, "xr": xr, "model": variables}
    if any(hasattr(host[name].type, "dims") for name in names):
        import pymc.dims  # May warn on import, so only for those who use it.

        namespace["pmd"] = pymc.dims
    with scratch:
        exec(text, namespace)
    return grafted(host, scratch)


class _Variables:
    """The ``model`` of exported code: it looks up by name the variables that the code has made or leaves alone."""

    def __init__(self, scratch: Model, kept: Mapping[str, Any]) -> None:
        self._scratch, self._kept = scratch, kept

    def __getitem__(self, name: str) -> Any:
        return self._kept[name] if name in self._kept else self._scratch.named_vars[name]


def _configured(config: dict[str, Any], chosen: Model, names: Sequence[str]) -> Model:
    """Return a copy of ``chosen`` in which the variables in ``names`` are built from the entries of ``config``."""
    host = copy_model(chosen)
    scratch = _empty_like(host)
    # A prior makes its own hyperpriors, and comes after them in the model.
    for name in reversed(writing.in_order(host, names)):
        if name not in scratch.named_vars:
            holder, key, entry_name = writing.config_place(host, config, name)
            options = {"xdist": True} if hasattr(host[name].type, "dims") else {}
            with scratch:
                holder[key].create_variable(entry_name, **options)
    return grafted(host, scratch)
