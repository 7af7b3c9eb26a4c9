"""The lines of a summary, and the phrases that every summary and report shares."""

from collections.abc import Sequence

from pymc_priorcv.core.criteria import CRITERIA, Criterion, MeanOver
from pymc_priorcv.core.errors import counted
from pymc_priorcv.core.grid import number_label

from .console import printable
from .view import View

#: A heading and its text.
Line = tuple[str, str]
#: The least width of a heading with its colon.
_HEADING = 9
#: From here on two significant digits round to 1 or more, and nats are shown to one decimal place.
_ROUNDS_TO_ONE = 0.995

#: How a paper would name a criterion. One that is not here goes by its title.
_CRITERIA_IN_WORDS = {
    "cv": "cross-validation",
    "loo": "leave-one-out cross-validation",
    "iscv": "leave-one-out cross-validation",
    "waicr": "WAICR, an asymptotic approximation to cross-validation",
    "waicrs": "WAICRS, an asymptotic approximation to cross-validation",
    "free_energy": "their marginal likelihood",
    "generalization": "their predictions of held-out data",
}
METHODS_IN_WORDS = {
    "integrate": "The posteriors were computed by numerical integration, with expectation propagation for any terms "
    "that are not Gaussian.",
    "reweight": "The posteriors were computed by importance sampling from the pooled draws of MCMC fits.",
    "refit": "Each prior's posterior was sampled by MCMC.",
}


def on_nats(lines: list[Line]) -> list[Line]:
    """Return a line that explains what nats are, if any of these lines mentions them."""
    meaning = "the unit of ArviZ's elpd, which is the log predictive density of all that is held out"
    return [("Nats", meaning)] if any(" nats" in text for _, text in lines) else []


def as_text(lines: list[Line]) -> str:
    """Join (heading, text) lines into a printable summary, with the texts aligned."""
    width = max(_HEADING, *(len(heading) + 1 for heading, _ in lines))
    return printable("\n".join(f"{heading + ':':<{width}} {text}" for heading, text in lines))


def nats(value: float) -> str:
    """A non-negative number of nats, to one decimal place, or to two significant digits if it is below 1."""
    return f"{value:.1f}" if value >= _ROUNDS_TO_ONE else number_label(value, 2)


def basis(view: View) -> str:
    """Say how the scores were made, as in "by loo on 10 observations, with integration and no sampling"."""
    fits = int(view.data.attrs["fits"])
    if view.integrated:
        effort = f"integration and {counted(fits, 'fit') if fits else 'no sampling'}"
    elif view.data.attrs["method"] == "asymptotic":
        effort = "no sampling"
    else:
        effort = counted(fits, "fit")
    return f"by {view.criterion} on {tested(view)}, with {effort}"


def tested(view: View) -> str:
    """What the criterion was computed on, such as "30 observations"."""
    attrs = view.data.attrs
    if view.kind.mean_over is MeanOver.FOLDS:
        return _tests_in_folds(view)
    if view.kind.mean_over is MeanOver.TEST_POINTS and attrs.get("tested"):
        return counted(int(attrs["tested"]), "test point")
    if attrs["units"] == 1:
        return "one term of the likelihood"
    return counted(int(attrs["units"]), attrs["unit_noun"])


def _tests_in_folds(view: View) -> str:
    """Say how many tests were made in how many folds, or how many forecasts from how many origins."""
    # The score is a mean over the tested observations, so its factor to nats is their number.
    observations = int(view.data["nats_per_score"].sel(criterion=view.criterion))
    tests = int(view.data.attrs.get("tests", observations))
    averaged = f" (averaged for each of {counted(observations, 'observation')})" if tests > observations else ""
    folds, horizon = int(view.data.attrs["folds"]), int(view.data.attrs["horizon"])
    if not horizon:
        return f"{counted(tests, 'test')} in {counted(folds, 'fold')}{averaged}"
    steps = "1 step" if horizon == 1 else f"up to {counted(horizon, 'step')}"
    return f"{counted(tests, 'forecast')} {steps} ahead from {counted(folds, 'origin')}{averaged}"


def stop_line(view: View) -> list[Line]:
    """A line on what is missing, if the time ran out."""
    message = view.data.attrs.get("stopped")
    return [("Partial", message.removesuffix("."))] if message else []


def time_line(view: View) -> list[Line]:
    """Return a line that advises scoring forecasts, if the data look ordered in time."""
    sign = view.data.attrs.get("ordered")
    if not sign:
        return []
    advice = "To score forecasts, pass cv=pcv.future(start)"
    return [("Time", f"{sign}, so {view.criterion} measures interpolation. {advice}")]


def worth_reading(view: View, notes: Sequence[str]) -> list[str]:
    """Return the notes, without those on criteria that the verdict ignores."""
    beginnings = tuple(criterion.note("") for criterion in without_a_say(view))
    return [note for note in notes if not note.startswith(beginnings)]


def without_a_say(view: View) -> list[Criterion]:
    """Return the criteria that the verdict ignores.

    They are the default columns that the user did not ask for, and that only approximate prediction or do not aim at
    it.
    """
    asked = [view.criterion, *view.data.attrs.get("asked", "").split()]
    unasked = [criterion for criterion in CRITERIA.values() if criterion.default and criterion.name not in asked]
    return [criterion for criterion in unasked if criterion.asymptotic or not criterion.predictive]


def criterion_in_words(view: View) -> str:
    """Name the ranking criterion as a paper would, such as "leave-one-out cross-validation"."""
    words = _CRITERIA_IN_WORDS.get(view.criterion, view.kind.title)
    by_group = view.kind.mean_over is MeanOver.UNITS and view.data.attrs["unit_noun"] == "group"
    return words.replace("one-out", "one-group-out") if by_group else words


def capitalised(text: str) -> str:
    """Turn a phrase into a sentence, with a capital letter and a full stop."""
    return f"{text[0].upper()}{text[1:]}."
