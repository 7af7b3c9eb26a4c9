"""How a posterior is to be sampled: from where, in which coordinates, and for how long."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_priorcv.core import policy
from pymc_priorcv.core.settings import Settings
from pymc_priorcv.model import probing
from pymc_priorcv.model.candidate import Candidate

from .fit import Fit, State
from .frames import Guess, root_of
from .job import Job, unit_root

#: Gives what earlier fits say of a state's posterior, if anything.
Guesser = Callable[[State], Guess | None]

#: A slow fit's correlations are taken over if it has this many draws for each parameter.
_DRAWS_PER_PARAMETER = 10
#: Chains start within the first of these scales at which none of so many trial points is stuck. One is if its
#: log-density has fallen by this multiple of the size of the centre's.
_SCALES, _TRIAL_STARTS, _STUCK = (1.0, 0.3, 0.1, 0.03, 0.01), 16, 1e6


@dataclass(frozen=True)
class Request:
    """A posterior to sample, and how carefully.

    ``care`` indexes the target acceptance rates in ``policy.ACCEPT``. A repeat of a ``failed`` fit runs ``thin`` times
    as long. With ``once``, a bad fit is not repeated.
    """

    state: State
    care: int
    failed: Fit | None = None
    thin: int = 1
    warm_start: bool = False
    once: bool = False
    #: Whether a fit is repeated even if its chains are far apart.
    persists: bool = True
    #: Whether a leave-out fit is as long and as careful as any other.
    in_full: bool = False
    #: Whether the fit is made for a tail that the others lack. It is then as long as any, and takes small steps.
    for_tail: bool = False


def frame_for(request: Request, start: np.ndarray, guesser: Guesser) -> Guess:
    """The best guess at the posterior's centre and shape. ``start`` is a point of finite density."""
    candidate, failed = request.state.candidate, request.failed
    density, plain = candidate.density, Guess(start, unit_root(len(start)))
    if not (density.differentiable and density.smooth):
        return plain
    if failed and failed.mixes_slowly:
        return guess_from(failed)
    if (frame := guesser(request.state)) is None:
        return replace(plain, root=plain.root * _safe_scale(candidate, start))
    possible = np.isfinite(density.log_prior(frame.centre[None], [candidate.hyper])).all()
    return frame if possible else replace(frame, centre=start)


def _safe_scale(candidate: Candidate, start: np.ndarray) -> float:
    """Return 1, or the first smaller scale within which chains can start without being stuck for good.

    That happens where the log-density has fallen so far that its slope allows no step.
    """
    offsets = np.random.default_rng(0).uniform(-1, 1, (_TRIAL_STARTS, len(start)))
    with np.errstate(all="ignore"):
        [level] = probing.log_posterior(candidate, start[None])
        for scale in _SCALES:
            levels = probing.log_posterior(candidate, start + scale * offsets)
            if (levels[np.isfinite(levels)] > level - _STUCK * (1 + abs(level))).all():
                break
    return scale


def guess_from(fit: Fit) -> Guess:
    """The centre and shape of a faulty fit's draws."""
    centre = fit.draws.mean(axis=0)
    rows = (fit.draws - centre) / fit.count**0.5
    return Guess(centre, root_of(rows, fit.count > _DRAWS_PER_PARAMETER * len(centre)))


def job_for(request: Request, frame: Guess, settings: Settings, seed: int, informed: bool) -> Job:
    """Turn a request into the sampler's job.

    ``informed`` says that the frame comes from earlier draws. Whether to compile is decided later.
    """
    candidate, fold = request.state.candidate, request.state.fold
    length = settings.chain_length if fold.unit is None or request.in_full else settings.short_draws
    is_brief = request.warm_start and not (request.failed or request.in_full or request.for_tail)
    return Job(
        hyper=candidate.hyper,
        weights=fold.weights(candidate.density.observations),
        centre=frame.centre,
        root=frame.root,
        seed=seed,
        draws=settings.draws if request.for_tail else length,
        tune=_tuning_steps(request, frame, settings),
        chains=settings.chains,
        cores=settings.cores,
        target_accept=max(settings.target_accept, policy.ACCEPT[max(request.care, request.for_tail)]),
        native=False,
        thin=request.thin,
        depth=settings.depth if is_brief else policy.DEPTH,
        correlated=informed and not frame.accurate and frame.root.ndim == 2 and not request.care,
    )


def _tuning_steps(request: Request, frame: Guess, settings: Settings) -> int:
    """Return the number of tuning iterations for a fit. A repeated fit tunes at least twice as long."""
    repeated = request.care > 0 or request.thin > 1
    if settings.tune:
        return 2 * settings.tune if repeated else settings.tune
    if not request.state.candidate.density.differentiable:
        usual = policy.TUNE_LONG
    elif frame.accurate or request.warm_start:
        usual = policy.TUNE_WHITENED
    else:
        usual = policy.TUNE
    return max(2 * usual, policy.TUNE_LONG) if repeated else usual
