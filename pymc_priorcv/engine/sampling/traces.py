"""Convert between ArviZ containers and arrays of unconstrained draws, and check a user's fit."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy.stats import binom

from pymc_priorcv.core.aliases import Model
from pymc_priorcv.core.errors import listing
from pymc_priorcv.model.candidate import Candidate
from pymc_priorcv.model.density.joint import chunks
from pymc_priorcv.model.editing.centring import SUFFIX, as_reported, reported, shifts
from pymc_priorcv.model.editing.clone import annotations
from pymc_priorcv.model.editing.holders import other_observations
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.precision import has_single_precision
from pymc_priorcv.model.graph.program import Program, building
from pymc_priorcv.model.probing import guarded
from pymc_priorcv.model.readers import labelled
from pymc_priorcv.numerics.invariance import FALSE_ALARM, is_invariant
from pymc_priorcv.upstream import compat

from .discrete import refreshed
from .job import Arrays

ADVICE = "Pass a fit of this very model, or leave idata out."
#: From PyMC's and nutpie's names for a transition's mean probability of acceptance and its length, to ours.
_ADAPTATION = {"acceptance_rate": "accepted", "mean_tree_accept": "accepted", "n_steps": "user_steps"}
#: A shorter chain gives too few batches to judge its Monte Carlo error.
_FEWEST_DRAWS = 50
#: In nats. A recorded log density is this model's if the difference has a smaller sd, which leaves room for rounding.
_SAME_DENSITY = 1e-3
#: A chain that is stuck far out has a density so large that this share of it, its rounding, is more than that.
_DOUBLE_ROUNDING = 1e-12
#: A model in float32 records it with a further error of up to this share, which is two units in the last place.
_SINGLE_ROUNDING = 2.4e-7
#: The share of a chain's moves that must reach a new point. A sampler almost never returns to one, as resampling does.
_LEAST_DISTINCT = 0.95
#: Stein's identities are tested on the means of this many batches, since draws are autocorrelated. There are two for
#: each parameter, so one fails only beyond the second number of standard errors: by chance, three times in a million.
_STEIN_BATCHES, _STEIN_LIMIT = 40, 5.5
#: A parameter's values are low, or high, in this share of the draws.
_QUARTER = 0.25


def to_idata(candidate: Candidate, arrays: Arrays) -> Any:
    """Return a fit as an ArviZ container, with its Deterministics, pointwise log-likelihood, data and coordinates."""
    terms, density, hyper = candidate.variant.terms, candidate.density, candidate.hyper
    chains, draws, size = arrays["points"].shape
    points = arrays["points"].reshape(-1, size)
    own_hyper = hyper[: len(terms.hypers)]
    with building():
        reported_model = as_reported(terms.model)
        inputs = [*terms.values, *terms.hypers.values()]
        deterministics = Program(inputs, terms.bound(list(terms.deterministics.values())))
        data = terms.data(own_hyper)

    def at_draws(names: Iterable[str], function: Callable[[np.ndarray], Sequence[np.ndarray]]) -> Arrays:
        """A function's outputs by name, each as (chain, draw, ...)."""
        by_chunk = [function(points[rows]) for rows in chunks(len(points), density.observations.layout.size)]
        outputs = [np.concatenate(parts) for parts in zip(*by_chunk)]
        return {name: output.reshape(chains, draws, *output.shape[1:]) for name, output in zip(names, outputs)}

    free_names = [entry.name for entry in density.natural_layout.entries]
    posterior = at_draws(free_names, lambda x: density.natural(x, hyper))
    posterior |= at_draws(terms.deterministics, lambda x: deterministics.map(density.layout.split(x), own_hyper))
    groups = {
        "posterior": reported(terms.model, posterior, (chains, draws)),
        "log_likelihood": at_draws(terms.pointwise, lambda x: density.by_variable(x, hyper)),
        "sample_stats": {name: value for name, value in arrays.items() if name != "points"},
    }
    datasets = {name: labelled(reported_model, group, ("chain", "draw")) for name, group in groups.items()}
    observed = {name: np.array(values) for name, values in zip(terms.observed, data)}
    datasets["observed_data"] = labelled(terms.model, observed, ())

    # Without these, PyMC takes the model's data as changed, and draws what depends on them from the prior.
    swept = dict(zip(terms.shared, own_hyper))
    constants = {
        shared.name: np.array(swept[shared] if shared in swept else shared.get_value(), shared.dtype)
        for shared in terms.model.data_vars
    }
    if constants:
        datasets["constant_data"] = labelled(terms.model, constants, ())
    return compat.container(datasets)


def from_idata(candidate: Candidate, idata: Any) -> Arrays:
    """The unconstrained draws of a user's fit, after checking that it belongs to this model."""
    naturals = _read_posterior(candidate, idata)
    chains, draws = shape = naturals.shape[:2]
    if draws < _FEWEST_DRAWS:
        raise ValueError(f"idata has {draws} draws per chain, and at least {_FEWEST_DRAWS} are needed. {ADVICE}")
    if others := other_observations(candidate.variant.terms.model, idata):
        raise ValueError(f"idata was fitted to other values of {listing(map(repr, others))}. {ADVICE}")

    points = candidate.density.unconstrained(naturals.reshape(chains * draws, -1), candidate.hyper)
    lp = _log_posterior(candidate, points)
    if not np.isfinite(lp).all():
        raise ValueError(f"idata has draws that are impossible under this model. {ADVICE}")
    stats = _read_statistics(idata, shape)
    _check_same_density(candidate, points.reshape(*shape, -1), lp.reshape(shape), stats)
    diverging = np.asarray(stats.get("diverging", np.zeros((*shape, 1))).any(axis=2))
    arrays = {"points": points.reshape(*shape, -1), "diverging": diverging, "lp": lp.reshape(shape)}
    return arrays | {ours: stats[theirs].mean(axis=2) for theirs, ours in _ADAPTATION.items() if theirs in stats}


def _log_posterior(candidate: Candidate, points: np.ndarray) -> np.ndarray:
    """Return the (points,) log posterior at unconstrained points, up to a constant."""
    density, hyper = candidate.density, candidate.hyper

    def at(part: np.ndarray) -> np.ndarray:
        return (density.log_prior(part, [hyper])[0] + density.total_log_likelihood(part, hyper))[:, None]

    return guarded(at, points, 1)[:, 0]


def _read_posterior(candidate: Candidate, idata: Any) -> np.ndarray:
    """Return the draws of the free variables on their own scales, end to end, as (chain, draw, values).

    Raise if one is missing, or has the wrong shape.
    """
    model, entries = candidate.variant.terms.model, candidate.density.natural_layout.entries
    posterior = compat.group(idata, "posterior")
    if posterior is None or not {"chain", "draw"} <= set(posterior.dims):
        raise TypeError("idata must be an ArviZ container with a posterior group, as pm.sample returns.")
    posterior = _with_offsets(model, posterior)
    if missing := [entry.name for entry in entries if entry.name not in posterior]:
        raise ValueError(f"idata has no draws of {listing(map(repr, missing))}. {ADVICE}")
    naturals = _naturals(model, posterior)
    for entry, values in zip(entries, naturals):
        shape = values.shape[2:]
        if shape != entry.shape:
            raise ValueError(f"{entry.name!r} has shape {shape} in idata, {entry.shape} in the model. {ADVICE}")
    return join(naturals, 2)


def _read_statistics(idata: Any, shape: tuple[int, ...]) -> dict[Any, np.ndarray]:
    """The sampler's statistics as (chain, draw, step method). Several step methods may each record one."""
    stats = compat.group(idata, "sample_stats") or xr.Dataset()
    by_draw = {name: x.transpose("chain", "draw", ...) for name, x in stats.items() if {"chain", "draw"} <= set(x.dims)}
    return {name: x.to_numpy().reshape(*shape, -1) for name, x in by_draw.items() if x.shape[:2] == shape}


def _check_same_density(candidate: Candidate, points: np.ndarray, lp: np.ndarray, stats: dict[Any, np.ndarray]) -> None:
    """Raise unless the sampler recorded this (chain, draw) log density. Where no record can tell, test the draws.

    A step method records the density after its own turn, which others may follow with turns that are not known.
    """
    density, recorded = candidate.density, stats.get("lp", stats.get("logp"))
    if recorded is not None and not np.ptp(recorded):  # Beside a step for discrete parameters, PyMC may leave it at 0.
        recorded = None
    if recorded is not None and _was_recorded(candidate, points, lp, recorded):
        return
    has_other_turns = "nstep_in" in stats or ("scaling" in stats and not density.discrete.any())
    cannot_tell = recorded is None or recorded.shape[2] > 1 or has_other_turns
    if cannot_tell and (not density.differentiable or _scores_vanish(candidate, np.concatenate(points))):
        return
    raise ValueError(
        "idata was drawn under another prior, other data or another parametrisation, or from an "
        f"approximation to the posterior. {ADVICE}"
    )


def _was_recorded(candidate: Candidate, points: np.ndarray, lp: np.ndarray, recorded: np.ndarray) -> bool:
    """Whether some step method's record is ``lp`` up to a constant, or the density before the discrete moves.

    Only draws that moved count, since Hamiltonian Monte Carlo records the density of a proposal that it rejects.
    """
    is_discrete = candidate.density.discrete
    moved = (points[:, 1:] != points[:, :-1])[..., ~is_discrete].any(axis=2)
    if not moved.any():  # The test of the draws says what is wrong with these.
        return True
    log_densities = [lp[:, 1:][moved]]
    if is_discrete.any():
        log_densities.append(_log_posterior(candidate, np.where(is_discrete, points[:, :-1], points[:, 1:])[moved]))
    tolerance = _SAME_DENSITY + _DOUBLE_ROUNDING * np.abs(lp).max()
    if has_single_precision(candidate.variant.terms.model):
        tolerance += _SINGLE_ROUNDING * np.abs(lp).mean()
    # Some samplers record minus the log density.
    records = [sign * record for record in recorded[:, 1:][moved].T for sign in (1, -1)]
    return any(np.std(values - record) < tolerance for values in log_densities for record in records)


def _with_offsets(model: Model, posterior: xr.Dataset) -> xr.Dataset:
    """Return the posterior with the standard normals of group effects, which Bambi drops, restored.

    Each is its effect divided by its scale.
    """
    for rv in model.free_RVs:
        if not rv.name.endswith("_offset") or rv.name in posterior:
            continue
        effect = rv.name.removesuffix("_offset")
        parents = ancestors([model.named_vars.get(effect, rv)], model.free_RVs)
        scales = [parent.name for parent in parents if parent in model.free_RVs and parent is not rv]
        if len(scales) == 1 and effect in posterior.data_vars and scales[0] in posterior.data_vars:
            posterior = posterior.assign({rv.name: posterior[effect] / posterior[scales[0]]})
    return posterior


def _naturals(model: Model, posterior: xr.Dataset) -> list[np.ndarray]:
    """Return each free variable's draws in the model's order of dimensions, with Bambi's intercepts centred again."""
    values = {}
    for rv in model.free_RVs:
        stored_centred = rv.name in annotations(model).centring and rv.name + SUFFIX in posterior
        variable = posterior[rv.name + SUFFIX if stored_centred else rv.name]
        dims = model.named_vars_to_dims.get(rv.name) or ()
        order = dims if set(dims) <= set(variable.dims) else ()
        values[rv.name] = variable.transpose("chain", "draw", *order, ...).to_numpy()
    if posterior.attrs.get("modeling_interface") == "bambi":
        shape = (posterior.sizes["chain"], posterior.sizes["draw"])
        for name, shift in shifts(model, values, shape).items():
            if name + SUFFIX not in posterior:
                values[name] = values[name] + shift
    return list(values.values())


def doubt_about(candidate: Candidate, points: np.ndarray) -> str:
    """Why (chain, draw, parameter) draws cannot stand for the candidate's posterior, or an empty string.

    A recorded log-density shows which model was evaluated, but not how the draws were made.
    """
    density = candidate.density

    def log_density(at: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            lp = _log_posterior(candidate, np.where(density.discrete, at.round(), at))
        inside = np.isfinite(lp) & (np.abs(at[:, density.periodic]) <= np.pi).all(1)
        return np.where(inside, lp, -np.inf)

    # A chain repeats its continuous parameters only by staying where it is.
    flat = np.concatenate(points)[:, ~density.discrete]
    visits = 1 + np.count_nonzero((flat[1:] != flat[:-1]).any(1))
    if flat.size and len(np.unique(flat, axis=0)) < _LEAST_DISTINCT * visits:
        return "its draws are resampled or copied, so their Monte Carlo error is unknown; pass a fit by pm.sample"
    # A whole number plus uniform noise has a density, which is that of the nearest whole number.
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, points.shape) * density.discrete
    if not is_invariant(points + noise, log_density):
        return (
            "its draws do not follow the posterior, as with a variational or Laplace approximation, an edited trace "
            "or chains that have not converged; pass a converged fit by pm.sample"
        )
    return ""


def place_of_divergences(candidate: Candidate, arrays: Arrays) -> str:
    """Say where a fit diverged, as in ", mostly at low values of tau", or return an empty string.

    Most divergent draws must lie in the lowest or highest quarter of that parameter, and more than chance explains.
    """
    density, diverging = candidate.density, arrays["diverging"].ravel().astype(bool)
    values = join(density.natural(np.concatenate(arrays["points"]), candidate.hyper))
    low, high = np.quantile(values, [_QUARTER, 1 - _QUARTER], axis=0)
    counts = np.array([(values[diverging] < low).sum(axis=0), (values[diverging] > high).sum(axis=0)])
    chance = counts.size * binom.sf(counts.max() - 1, diverging.sum(), _QUARTER)
    if 2 * counts.max() <= diverging.sum() or chance > FALSE_ALARM:
        return ""
    side, parameter = np.unravel_index(counts.argmax(), counts.shape)
    return f", mostly at {('low', 'high')[side]} values of {density.natural_layout.labels[parameter]}"


def with_jumps(candidate: Candidate, arrays: Arrays) -> Arrays:
    """A fit after Metropolis jumps of any discrete parameters, whose far values short steps seldom reach."""
    density, shape = candidate.density, arrays["points"].shape
    if not density.discrete.any():
        return arrays
    weights = np.ones(density.observations.layout.size)
    points = refreshed(density, candidate.hyper, weights, np.concatenate(arrays["points"]), seed=0)
    return arrays | {"points": points.reshape(shape), "lp": _log_posterior(candidate, points).reshape(shape[:2])}


def _scores_vanish(candidate: Candidate, points: np.ndarray) -> bool:
    """Whether E[s] = 0 and E[1 + s (x - mean)] = 0 for each parameter x and its score s = ∂ log p / ∂x.

    These are Stein's identities for location and scale. Draws of another posterior break them.
    """
    density = candidate.density
    score = density.likelihood_score(points, candidate.hyper) + density.prior_score(points, candidate.hyper)
    terms = np.hstack([score, 1 + score * (points - points.mean(0))])
    batch_means = np.array([batch.mean(0) for batch in np.array_split(terms, _STEIN_BATCHES)])
    standard_errors = batch_means.std(0, ddof=1) / np.sqrt(_STEIN_BATCHES)
    return bool((np.abs(batch_means.mean(0)) <= _STEIN_LIMIT * standard_errors).all())
