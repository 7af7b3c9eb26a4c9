"""Fits by PyMC's own step methods, for models that NUTS alone cannot sample."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pymc_priorcv.core.aliases import Model
from pymc_priorcv.core.clock import check_time
from pymc_priorcv.model.density.joint import Density, total
from pymc_priorcv.model.editing.clone import copy_model, model_in_double
from pymc_priorcv.model.graph.layout import join
from pymc_priorcv.model.graph.program import LOCK
from pymc_priorcv.model.graph.rewrites import substitute
from pymc_priorcv.upstream import compat
from pymc_priorcv.upstream.pymc import step_methods_for

from .discrete import refreshed
from .job import Arrays, Job

#: A fit fails if one draw of the slice sampler takes more steps. Under an improper posterior it would never end.
_SLICE_STEPS = 1_000_000


def sample_with_pymc(subject: tuple[Density, Model], job: Job) -> Arrays:
    """Sample a candidate's model. Gives ``points`` as (chain, draw, parameter), ``diverging`` and ``lp``."""
    density, model = subject
    with LOCK, _quiet(), pytensor.config.change_flags(floatX="float64"):
        model = model_in_double(model)
        if (job.weights != 1).any():
            model = _with_weights(density, model, job)
        trace = _run(density, model, job)
        log_density = model.compile_logp()

    shape = (job.chains, job.draws)
    posterior = compat.group(trace, "posterior")
    assert posterior is not None
    naturals = [job.thinned(posterior[entry.name].to_numpy()) for entry in density.natural_layout.entries]
    points = density.unconstrained(join(naturals, 2).reshape(job.chains * job.draws, -1), job.hyper)
    if density.discrete.any():
        points = refreshed(density, job.hyper, job.weights, points, job.seed)
    names = [model.rvs_to_values[rv].name for rv in model.free_RVs]
    lp = [log_density(dict(zip(names, density.layout.split(point)))) for point in points]
    return {"points": points.reshape(*shape, -1), "diverging": _diverging(trace, job), "lp": np.reshape(lp, shape)}


def _run(density: Density, model: Model, job: Job) -> Any:
    """Run ``pm.sample``, and return its trace of the free variables."""
    options: dict[str, dict[str, float]] = {}
    # Beside discrete parameters, PyMC gives the continuous ones to NUTS.
    if density.discrete.any() and model.continuous_value_vars:
        options["nuts"] = {"target_accept": job.target_accept}
    if compat.SLICE_IS_UNBOUNDED and pm.Slice in step_methods_for(model):
        options["slice"] = {"iter_limit": _SLICE_STEPS}
    return pm.sample(
        draws=job.draws * job.thin,
        tune=job.tune,
        chains=job.chains,
        cores=1,
        random_seed=job.seed,
        model=model,
        nuts_sampler="pymc",
        progressbar=False,
        compute_convergence_checks=False,
        var_names=[rv.name for rv in model.free_RVs],
        callback=lambda **_: check_time(),
        **options,
    )


def _diverging(trace: Any, job: Job) -> np.ndarray:
    """Return a (chain, draw) mask of where any step method diverged. Some record no statistics at all."""
    shape = (job.chains, job.draws)
    stats = compat.group(trace, "sample_stats")
    if stats is None or "diverging" not in stats:
        return np.zeros(shape, bool)
    by_step_method = job.thinned(stats["diverging"].to_numpy()).reshape(*shape, -1)
    return np.asarray(by_step_method.any(-1))


def _with_weights(density: Density, model: Model, job: Job) -> Model:
    """A copy of the model with a Potential that gives each observation its weight."""
    model = copy_model(model)
    inputs = dict(zip(density.values, (model.rvs_to_values[rv] for rv in model.free_RVs)))
    inputs |= {hyper: pt.constant(value) for hyper, value in zip(density.hypers, job.hyper)}
    masks = density.observations.layout.split(job.weights)
    dropped = total(density.fitted) - total(density.weighted(masks))
    pm.Potential("left out", -substitute([dropped], inputs)[0], model=model)
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence PyMC's log and warnings. The fit gets diagnostics of its own."""
    logger = logging.getLogger("pymc")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
