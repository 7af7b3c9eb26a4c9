"""Score a grid of priors."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from pymc_priorcv.core.clock import Clock
from pymc_priorcv.core.settings import make_settings
from pymc_priorcv.engine.sweep import PathLike, Sweep, check_grid
from pymc_priorcv.engine.targets.forecasts import split_for
from pymc_priorcv.model.editing.source import Source
from pymc_priorcv.model.editing.writing import described
from pymc_priorcv.model.graph.program import building
from pymc_priorcv.model.space import Space

from .result import PriorSelection, conclude


def hyperparameters(model: Any) -> dict[str, Any]:
    """The numeric keys that a grid can sweep, with their current values.

    A parameter appears under each name that its distribution accepts, such as ``sigma`` and
    ``tau``. For a function that builds the model, these are its arguments and their defaults.

    Parameters
    ----------
    model
        As in :func:`select_prior`.

    Returns
    -------
    dict
        ``{key: current value}``.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     _ = pm.Poisson("y", pm.HalfCauchy("rate", 5), observed=[2, 0, 3])
    >>> hyperparameters(model)
    {'rate.beta': 5.0}
    """
    source = Source(model)
    with building():
        return source.keys.sweepable() if source.keys else source.defaults()


def describe_priors(model: Any) -> str:
    """One line for each prior, as it would be written. A key is a variable's name, a dot, and a parameter's.

    Parameters
    ----------
    model
        As in :func:`select_prior`. A function is called with its defaults.

    Returns
    -------
    str

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("beta", 0, 2 * pm.HalfCauchy("tau", 5), shape=3)
    >>> describe_priors(model)
    tau ~ HalfCauchy(beta=5)
    beta ~ Normal(mu=0, sigma=2 * tau, shape=(3,))
    """
    source = Source(model)
    with building():
        return described(source.keys.model if source.keys else source.build({}))


def select_prior(
    model: Any,
    grid: Mapping[Any, Any] | Sequence[Mapping[Any, Any]],
    *,
    criterion: str | None = None,
    include: Sequence[str] = (),
    method: str = "auto",
    var_names: Sequence[str] | None = None,
    groups: Any = None,
    cv: Any = None,
    quantities: Any = None,
    null: Any = None,
    ci_prob: float = 0.95,
    holdout: Mapping[str, Any] | None = None,
    log_normalizer: Callable[[dict[str, Any]], float] | None = None,
    idata: Any = None,
    max_refits: int = 100,
    max_fits: int | None = None,
    max_time: float | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    target_accept: float = 0.8,
) -> PriorSelection:
    """Find which prior in a grid predicts best, and whether it matters.

    Parameters
    ----------
    model
        A ``pm.Model``, a Bambi model, an object that holds a ``pm.Model`` and perhaps its fit, or a
        function from the grid's keys to one of these. It is never modified, and later changes to it
        do not reach the result.
    grid
        ``{key: values}`` for the product, last key fastest, or a list of dicts. A key is a
        ``pm.Data`` name, ``"variable.parameter"``, a variable's name with distributions as
        values, or a tuple of keys that share a value. A key that a dict leaves out keeps its current value.
        A value from pandas or xarray is aligned by its labels.
    criterion
        What ranks the candidates: ``loo``, ``iscv``, ``waic``, ``dic``, ``free_energy``,
        ``waicr``, ``waicrs``, ``generalization`` or ``cv``. By default ``cv`` if folds are given, or else ``loo``.
    include
        Further criteria for the table.
    method
        ``integrate`` integrates out the parameters that are Gaussian given the rest. ``reweight``
        lets a few fits serve the grid, ``refit`` makes one each, and ``asymptotic`` gives only WAICR.
        ``auto`` takes the cheapest that is accurate.
    var_names
        The observed variables and Potentials to score. By default, every observed variable.
    groups
        One label per observation, or the name of a coordinate, or of a column or an index level of Bambi's data, to
        leave out whole groups.
    cv
        A number of folds, an object with scikit-learn's ``split``, pairs of (train, test) indices,
        or :func:`future`. Adds the ``cv`` column. A number of folds keeps ``groups`` whole.
        An observation that is tested several times counts once, with the mean of its tests.
    quantities
        What ``estimates`` holds: names of variables, or ``{label: function}``. A function takes the
        posterior as an ``xarray.Dataset``, and keeps ``chain`` and ``draw``. By default, the top-level parameters.
    null
        The value that means no effect: a number, or ``{label: number}``. By default 0. ``estimates`` has the mass
        above it, and the verdict says where an interval's cover of it changes.
    ci_prob
        The mass of every interval, which is equal-tailed.
    holdout
        ``{pm.Data name: test values}``. Adds the ``generalization`` column.
    log_normalizer
        A function of a candidate's dict that gives the log of the whole prior's integral, for the
        free energy of a model that is not known to be normalised. Add the log of the likelihood's
        integral over the data, if that is not zero.
    idata
        An MCMC fit of ``model`` as it stands, used in place of a first fit if its draws follow the posterior.
    max_refits
        The most fits to spend on folds, and on observations with a high Pareto k.
    max_fits
        The most new fits of any kind. With 0 and ``idata``, only that is used. What they do not reach is unreliable.
    max_time
        Seconds. Soon after them the call returns what it has, and warns of what is missing and what that would cost.
        Candidates that it did not finish are unreliable. A compilation cannot be interrupted. A first Ctrl-C has the
        same effect, and a second aborts.
    executor
        Spreads the fits. The result is the same as without it.
    checkpoint
        A folder that keeps each finished fit, so that the same call resumes.
    random_seed, progressbar, draws, tune, chains, cores, target_accept
        As in ``pm.sample``. They apply to each fit.

    Returns
    -------
    PriorSelection
        With a row of its table for each candidate. Print it for the verdict.

    Raises
    ------
    ValueError, TypeError
        For bad input, before any sampling.

    References
    ----------
    Watanabe (2015), Bayesian cross validation and WAIC for predictive prior design in regular
    asymptotic theory, arXiv:1503.07970.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_priorcv as pcv
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10)
    ...     y = pm.Normal("y", mu, 1, observed=[0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 2.0])
    >>> result = pcv.select_prior(model, {"mu.sigma": [0.1, 0.3, 1, 3]}, progressbar=False)
    >>> result.best
    {'mu.sigma': 1.0}

    Two keys give every pair of their values. Here the marginal likelihood ranks them.

    >>> grid = {"mu.mu": [-2, 0.5, 3], "mu.sigma": [0.2, 0.25]}
    >>> result = pcv.select_prior(model, grid, criterion="free_energy", progressbar=False)
    >>> len(result.table), result.best["mu.mu"]
    (6, 0.5)
    """
    clock = Clock(max_time)
    settings = make_settings(
        criterion,
        include,
        method,
        random_seed,
        has_holdout=holdout is not None,
        has_folds=cv is not None,
        has_quantities=quantities is not None or null is not None,
        log_normalizer=log_normalizer,
        ci_prob=ci_prob,
        max_refits=max_refits,
        max_fits=max_fits,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=cores,
        target_accept=target_accept,
    )
    source = Source(model, idata)
    with building():
        parsed = source.parse(grid)
        check_grid(source, parsed.rows, settings, var_names, groups)
        space = Space(source, parsed.rows, var_names, groups, split=split_for(cv))
    sweep = Sweep(
        space,
        settings,
        holdout=holdout,
        idata=idata,
        executor=executor,
        checkpoint=checkpoint,
        cv=cv,
        quantities=quantities,
        clock=clock,
        null=null,
    )
    with sweep.store.runner.showing(progressbar and settings.needs_posterior):
        scores = sweep.evaluator.evaluate(sweep.problem)
    data, notes, doubts = sweep.finish(sweep.problem, scores, parsed)
    return conclude(sweep, space.candidates, data, notes, doubts)
