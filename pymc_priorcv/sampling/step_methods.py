"""Fits by PyMC's own step methods, for models that NUTS alone cannot sample."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from .. import compat
from ..aliases import Model
from ..model.density.joint import Density, total
from ..model.editing.clone import copy_model
from ..model.graph.layout import join
from ..model.graph.program import LOCK
from ..model.graph.rewrites import substitute
from .job import Arrays, Job


def sample_with_pymc(subject: tuple[Density, Model], job: Job) -> Arrays:
    """Sample a candidate's model. Gives ``points`` as (chain, draw, parameter), ``diverging`` and ``lp``."""
    density, model = subject
    with LOCK, _quiet():
        if (job.weights != 1).any():
            model = _with_weights(density, model, job)
        options = {"nuts": {"target_accept": job.target_accept}} if model.continuous_value_vars else {}
        trace = pm.sample(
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
            **(options if density.discrete.any() else {}),
        )
        log_density = model.compile_logp()
    posterior, kept = compat.group(trace, "posterior"), np.s_[:, job.thin - 1 :: job.thin]
    assert posterior is not None
    naturals = join([posterior[item.name].to_numpy()[kept] for item in density.natural_layout.entries], 2)
    points = density.unconstrained(naturals.reshape(job.chains * job.draws, -1), job.theta)
    shape = (job.chains, job.draws)
    # Some step methods record no statistics at all.
    stats = compat.group(trace, "sample_stats") or xr.Dataset()
    flags = stats["diverging"].to_numpy()[kept] if "diverging" in stats else np.zeros(shape, bool)
    names = [model.rvs_to_values[rv].name for rv in model.free_RVs]
    levels = [log_density(dict(zip(names, density.layout.split(point)))) for point in points]
    diverging = np.asarray(flags.reshape(*shape, -1).any(-1))
    return {"points": points.reshape(*shape, -1), "diverging": diverging, "lp": np.reshape(levels, shape)}


def _with_weights(density: Density, model: Model, job: Job) -> Model:
    """A copy of the model with a Potential that gives each observation its weight."""
    model = copy_model(model)
    inputs = dict(zip(density.values, (model.rvs_to_values[rv] for rv in model.free_RVs)))
    inputs |= {x: pt.constant(value) for x, value in zip(density.thetas, job.theta)}
    masks = density.observations.layout.split(job.weights)
    dropped = total(density.fitted) - total(density.weighted(masks))
    pm.Potential("left out", -substitute([dropped], inputs)[0], model=model)
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("pymc")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
