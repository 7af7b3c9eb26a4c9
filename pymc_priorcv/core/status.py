"""Why a fit is not used, or a score is withheld. Code looks at the reason, and only users read its text."""

from dataclasses import dataclass
from enum import Enum


class Reason(Enum):
    """A reason to reject a fit or withhold a score. Calling it with the details of its text gives a ``Doubt``."""

    # Fits.
    SAMPLER_FAILED = "the sampler failed"
    NOT_FINITE = "its log-likelihood is not finite at some draws"
    WRONG_DENSITY = "the sampler's log-density differs from the model's"
    DIVERGED = "{:.1%} of its transitions diverged"
    CHAINS_DISAGREE = "its chains disagree (R-hat {:.2f})"
    MIXES_SLOWLY = "its chains mix slowly (effective sample size {:.0f})"

    # Reweighted scores.
    NO_START = "the log-likelihood of {} is NaN or infinite at every starting point tried"
    OWN_FIT = "its own fit is unusable: {}"
    NEAREST_FIT = "the nearest fit is unusable: {}"
    OUT_OF_REACH = "no fit lies near enough to reweight; narrow the grid or use method='refit'"
    NO_FITS_LEFT = "the fits that max_fits={} allows do not reach it; allow more"
    OTHER_MODE = (
        "its posterior has another mode, in which chains disagree or which none visits; order or constrain the "
        "parameters, or choose priors that leave one mode"
    )
    UNSEEN_MASS = "its posterior has mass where no chain has been; reparametrise, or raise draws"
    BOUNDS_A_PARAMETER = (
        "{} limits the parameters' support, which importance sampling cannot undo; use criterion='waic' or holdout="
    )
    HEAVY_TAILS = "leaving out {} gives a high Pareto k; raise max_refits or draws"
    LEAVE_OUT_FIT = "leaving out {} gives a high Pareto k, and a fit without it is unusable: {}"
    FOLD_TAILS = "importance sampling does not reach {}; raise max_refits or draws"
    FOLD_FIT = "importance sampling does not reach {}, and a fit to a fold is unusable: {}"

    # Integration.
    FAILED_NODES = "numerical integration failed where its posterior lies; use method='reweight'"
    FEW_NODES = "numerical integration is too coarse for {}; use method='reweight'"
    SEVERAL_MODES = "its posterior has several modes, which integration cannot handle; use method='reweight'"
    PLATEAU = "its posterior has a plateau or a long tail, which integration cannot handle; use method='reweight'"
    NOT_GAUSSIAN = "no Gaussian stands in for the posterior that predicts {}; use method='reweight'"
    IMPRECISE = "the error of integration is too large; use method='reweight'"

    # The expansion.
    TOO_STRONG = "the prior is too strong for WAICR; use criterion='loo'"
    NOT_SMOOTH = "the prior is not smooth near the maximum of the likelihood; use criterion='loo'"
    OTHER_SUPPORT = "its support differs from that of the other candidates; use criterion='loo'"

    # The prior's integral.
    IMPROPER = "the prior of {!r} is improper"
    DECLARED_IMPROPER = "log_normalizer is not finite, so the prior is improper"
    POTENTIAL = "the Potential {!r} leaves the prior unnormalised"
    UNKNOWN_INTEGRAL = "the {} of {!r} is not known to integrate to one"
    RESTRICTED = "the transform of {!r} restricts its support by an unknown amount"
    CIRCULAR = "bridge sampling cannot integrate over a circular variable"

    # Any method.
    OUT_OF_TIME = "the call was stopped before {}; allow more time"
    DISAGREES = "the draws that reach it disagree with a better estimate of the current posterior; fit the model again"
    NOT_APPLICABLE = "{}"
    ONE_TERM = "one term of the likelihood leaves nothing to predict"
    UNDEFINED = "its {} is undefined"
    IMPOSSIBLE_TEST = "the held-out {} has no finite log-likelihood"

    def __call__(self, *details: object) -> "Doubt":
        return Doubt(self, details)


@dataclass(frozen=True)
class Doubt:
    """Why one fit or score is not trusted: a ``Reason``, with the details that fill in its text."""

    reason: Reason
    details: tuple[object, ...] = ()

    def __str__(self) -> str:
        return self.reason.value.format(*self.details)


#: None where all is well.
Status = Doubt | None

UNSCORED = Reason.OUT_OF_TIME("it was scored")
UNREFINED = Reason.OUT_OF_TIME("its integration was refined and checked")
UNFITTED = Reason.OUT_OF_TIME("the fits that it needs were made")
