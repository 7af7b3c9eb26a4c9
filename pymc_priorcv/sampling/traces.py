"""Between ArviZ containers and arrays of unconstrained draws."""

from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors

from .. import compat
from ..errors import listing
from ..model.candidate import Candidate
from ..model.density.joint import chunks
from ..model.editing.centring import SUFFIX, as_reported, reported, shifts
from ..model.editing.clone import annotations
from ..model.editing.holders import other_observations
from ..model.graph.layout import join
from ..model.graph.program import Program, building
from ..model.quantities import labelled
from ..numerics.invariance import is_invariant
from .job import Arrays

ADVICE = "Pass a fit of this very model, or leave idata out."
#: The share of a chain's moves that must reach a new point.
_LEAST_DISTINCT = 0.95


def to_idata(candidate: Candidate, arrays: Arrays) -> Any:
    """A fit with its Deterministics, pointwise log-likelihood and data, under the model's coordinates."""
    terms, density = candidate.variant.terms, candidate.density
    chains, draws, size = arrays["points"].shape
    points = arrays["points"].reshape(-1, size)
    own = candidate.theta[: len(terms.thetas)]
    with building():
        named = as_reported(terms.model)
        derived = Program([*terms.values, *terms.thetas.values()], terms.bound(list(terms.deterministics.values())))
        data = terms.data(own)

    def gather(function: Any) -> list[np.ndarray]:
        parts = [function(points[part]) for part in chunks(len(points), density.observations.layout.size)]
        return [np.concatenate(x).reshape(chains, draws, *x[0].shape[1:]) for x in zip(*parts)]

    posterior = dict(
        zip((e.name for e in density.natural_layout.entries), gather(lambda x: density.natural(x, candidate.theta)))
    )
    posterior |= zip(terms.deterministics, gather(lambda x: derived.map(density.layout.split(x), own)))
    groups = {
        "posterior": reported(terms.model, posterior, (chains, draws)),
        "log_likelihood": dict(zip(terms.pointwise, gather(lambda x: density.by_variable(x, candidate.theta)))),
        "sample_stats": {name: value for name, value in arrays.items() if name != "points"},
    }
    datasets = {name: labelled(named, found, ("chain", "draw")) for name, found in groups.items()}
    datasets["observed_data"] = labelled(terms.model, dict(zip(terms.observed, map(np.array, data))), ())
    # Without these, PyMC takes the model's data as changed, and draws what depends on them from the prior.
    swept = dict(zip(terms.shared, own))
    if constants := {x.name: np.array(swept[x] if x in swept else x.get_value()) for x in terms.model.data_vars}:
        datasets["constant_data"] = labelled(terms.model, constants, ())
    return compat.container(datasets)


def from_idata(candidate: Candidate, idata: Any) -> Arrays:
    """The unconstrained draws of a user's fit, after checking that it belongs to this model."""
    density, model = candidate.density, candidate.variant.terms.model
    posterior, stats = compat.group(idata, "posterior"), compat.group(idata, "sample_stats")
    if posterior is None or not {"chain", "draw"} <= set(posterior.dims):
        raise TypeError("idata must be an ArviZ container with a posterior group, as pm.sample returns.")
    entries, posterior = density.natural_layout.entries, _with_offsets(model, posterior)
    if missing := [item.name for item in entries if item.name not in posterior]:
        raise ValueError(f"idata has no draws of {listing(map(repr, missing))}. {ADVICE}")
    naturals = _naturals(model, posterior)
    for item, value in zip(entries, naturals):
        if value.shape[2:] != item.shape:
            raise ValueError(f"{item.name!r} has shape {value.shape[2:]} in idata, {item.shape} in the model. {ADVICE}")
    shape = naturals[0].shape[:2]
    if shape[1] < 50:
        raise ValueError(f"idata has {shape[1]} draws per chain, and at least 50 are needed. {ADVICE}")
    if others := other_observations(model, idata):
        raise ValueError(f"idata was fitted to other values of {listing(map(repr, others))}. {ADVICE}")

    points = density.unconstrained(join(naturals, 2).reshape(shape[0] * shape[1], -1), candidate.theta)
    ours = density.log_prior(points, [candidate.theta])[0] + density.total_log_likelihood(points, candidate.theta)
    recorded = {} if stats is None else {name: x.to_numpy() for name, x in stats.items() if x.shape == shape}
    theirs = recorded.get("lp", recorded.get("logp"))
    if not np.isfinite(ours).all():
        raise ValueError(f"idata has draws that are impossible under this model. {ADVICE}")
    if theirs is not None and not density.discrete.any():
        # Some samplers record minus the log-density.
        agrees = min(np.std(ours - sign * theirs.ravel()) for sign in (1, -1)) < 1e-3
    elif density.discrete.any():
        raise ValueError("idata cannot be checked against a model with discrete parameters. Leave it out.")
    else:
        agrees = not density.differentiable or _scores_vanish(candidate, points)
    if not agrees:
        raise ValueError(
            "idata was drawn under another prior, other data or another parametrisation, or from an "
            f"approximation to the posterior. {ADVICE}"
        )
    diverging = np.array(recorded.get("diverging", np.zeros(shape, dtype=bool)))
    return {"points": points.reshape(*shape, -1), "diverging": diverging, "lp": ours.reshape(shape)}


def _with_offsets(model: Any, posterior: xr.Dataset) -> xr.Dataset:
    """Bambi drops the standard normals of group effects. Each is its effect over its scale."""
    for rv in (rv for rv in model.free_RVs if rv.name.endswith("_offset") and rv.name not in posterior):
        effect = rv.name.removesuffix("_offset")
        parents = ancestors([model.named_vars.get(effect, rv)], model.free_RVs)
        scales = [x.name for x in parents if x in model.free_RVs and x is not rv]
        if len(scales) == 1 and {effect, *scales} <= set(posterior):
            posterior = posterior.assign({rv.name: posterior[effect] / posterior[scales[0]]})
    return posterior


def _naturals(model: Any, posterior: xr.Dataset) -> list[np.ndarray]:
    """The free variables in the model's order of dimensions, with Bambi's intercepts centred again."""
    values = {}
    for name in (rv.name for rv in model.free_RVs):
        own = name + SUFFIX if name in annotations(model).centring and name + SUFFIX in posterior else name
        dims = model.named_vars_to_dims.get(name) or ()
        order = dims if set(dims) <= set(posterior[own].dims) else ()
        values[name] = posterior[own].transpose("chain", "draw", *order, ...).to_numpy()
    if posterior.attrs.get("modeling_interface") == "bambi":
        for name, shift in shifts(model, values, (posterior.sizes["chain"], posterior.sizes["draw"])).items():
            values[name] = values[name] + shift * (name + SUFFIX not in posterior)
    return list(values.values())


def doubt_about(candidate: Candidate, points: np.ndarray) -> str:
    """Why (chain, draw, parameter) draws cannot stand for the candidate's posterior, or an empty string.

    A recorded log-density shows which model was evaluated, but not how the draws were made.
    """
    density, flat = candidate.density, points.reshape(-1, points.shape[-1])

    def log_density(at: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            level = density.log_prior(at, [candidate.theta])[0] + density.total_log_likelihood(at, candidate.theta)
        inside = np.isfinite(level) & (np.abs(at[:, density.periodic]) <= np.pi).all(1)
        return np.where(inside, level, -np.inf)

    # A chain repeats a draw only by staying where it is.
    visits = 1 + np.count_nonzero((flat[1:] != flat[:-1]).any(1))
    if len(np.unique(flat, axis=0)) < _LEAST_DISTINCT * visits:
        return "its draws are resampled or copied, so their Monte Carlo error is unknown; pass a fit by pm.sample"
    if not is_invariant(points, log_density):
        return (
            "its draws do not follow the posterior, as with a variational or Laplace approximation, an edited trace "
            "or chains that have not converged; pass a converged fit by pm.sample"
        )
    return ""


def _scores_vanish(candidate: Candidate, points: np.ndarray) -> bool:
    """Stein's identities for each parameter's location and scale, which hold only for the true posterior."""
    density = candidate.density
    score = density.likelihood_score(points, candidate.theta) + density.prior_score(points, candidate.theta)
    terms = np.c_[score, 1 + score * (points - points.mean(0))]
    batches = np.array([batch.mean(0) for batch in np.array_split(terms, 40)])
    return bool((np.abs(batches.mean(0)) <= 5.5 * batches.std(0, ddof=1) / np.sqrt(40)).all())
