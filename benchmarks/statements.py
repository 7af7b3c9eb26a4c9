"""Hold all that a check says against quadrature: `python -m benchmarks.statements FIRST COUNT`.

Every scenario is rebuilt from what the tables and the report say that it was.
"""

import re
import sys
import time
import warnings

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

import pymc_priorcv as pcv
from pymc_priorcv.upstream import compat

from .analyses import KINDS, rebuilt

STARTS = ("alone", "from a fit", "alone", "from a fit, by reweighting")
#: The power of the scale to which each key is proportional, where that is not 1.
POWERS = {"lam": -1}


class Truth:
    """The exact answers to one check. The claim is that b is above ``cut``."""

    def __init__(self, analysis, cut, threshold):
        self.analysis, self.cut, self.threshold = analysis, cut, threshold
        self.log_evidence, self.masses = analysis.posterior(analysis.priors)

    def cdf(self, masses, name, x):
        return np.interp(x, self.analysis.edges[name], np.append(0, masses[name].cumsum()))

    def moments(self, masses, name):
        points = self.analysis.points[name]
        mean = masses[name] @ points
        return mean, np.sqrt(masses[name] @ (points - mean) ** 2)

    def margins(self, masses):
        """By label, the probit margins of the claim and of b's interval."""
        above, positive = ndtri((1 - self.cdf(masses, "b", [self.cut, 0])).clip(1e-12, 1 - 1e-12))
        return {"claim": np.array([above - ndtri(self.threshold)]), "b": np.array([positive, -positive]) - ndtri(0.975)}

    def flips(self, masses, label, slack):
        """Whether a conclusion differs from the current one by more than the slack, which may be negative."""
        now, then = self.margins(self.masses)[label], self.margins(masses)[label]
        nearest = np.minimum(np.abs(now), np.abs(then))
        return bool((np.where(now * then < 0, nearest, -nearest) > slack).any())

    def along(self, key, step):
        """The log Bayes factor and the masses at a step of one key."""
        name, parameter = key.split(".")
        present = self.analysis.priors[name].value(parameter)
        value = present * 2.0 ** (step * POWERS.get(parameter, 1))
        if parameter == "w":
            value = 1 / (1 + (1 / present - 1) / 4.0**step)
        return self.at(key, value)

    def at(self, key, value):
        log_evidence, masses = self.analysis.posterior(rebuilt(self.analysis.priors, f"{key} = {value}"))
        return log_evidence - self.log_evidence, masses


def false_estimates(truth, check, described):
    """Yield a text for each wrong figure under any scenario."""
    errors = check._record.scenarios["estimate"].sel(statistic="p_mcse").to_series()
    for name, rows in check.estimates.groupby("scenario"):
        log_evidence, masses = truth.analysis.posterior(rebuilt(truth.analysis.priors, described.get(name, name)))
        evidence = check.scenarios.loc[name]
        # The grid does not resolve a posterior that the data contradict this much.
        if not log_evidence - truth.log_evidence > -25:
            continue
        error = evidence["log_bayes_factor"] - log_evidence + truth.log_evidence
        is_resolved = max(own.max() for own in masses.values()) < 0.25
        if is_resolved and abs(error) > 4 * np.nan_to_num(evidence["mcse"]) + 0.05 + 0.015 * abs(
            evidence["log_bayes_factor"]
        ):
            yield f"{name}: log Bayes factor off by {error:.2f}"
        for row in rows.itertuples():
            if row.quantity == "claim":
                if abs(error := row.mean - 1 + truth.cdf(masses, "b", truth.cut)) > 4 * row.mcse + 0.01:
                    yield f"{name}: the claim's probability is off by {error:.3f}"
                continue
            mean, sd = truth.moments(masses, row.quantity)
            edges = truth.analysis.edges[row.quantity]
            cell = np.diff(edges)[masses[row.quantity].argmax()]
            if abs(row.mean - mean) > 4 * row.mcse + 0.05 * sd + cell / 2:
                yield f"{name}: the mean of {row.quantity} is off by {(row.mean - mean) / sd:.2f} sd"
            # A normal's 2.5% quantile has 2.7 times the error of its mean.
            reach = 0.1 * sd + cell + 4 * 2.7 * np.nan_to_num(row.mcse)
            for end, mass in ((row.lower, 0.025), (row.upper, 0.975)):
                below, above = truth.cdf(masses, row.quantity, end + reach * np.array([-1, 1]))
                if below > mass + 0.015 or above < mass - 0.015:
                    yield f"{name}: an end of {row.quantity} has the probability {(below + above) / 2:.3f}"
            if (
                abs(error := row.p_above - 1 + truth.cdf(masses, row.quantity, 0))
                > 0.02 + 4 * errors[name, row.quantity]
            ):
                yield f"{name}: p_above of {row.quantity} is off by {error:.2f}"


def false_shares(truth, check, described, slack):
    _, weak = truth.analysis.posterior(rebuilt(truth.analysis.priors, described["all weak"]))
    for name, prior in truth.analysis.priors.items():
        row, variance = check.conclusions.loc[name], truth.moments(truth.masses, name)[1] ** 2
        share = np.clip(max(1 - variance / truth.moments(weak, name)[1] ** 2, variance / prior.variance), 0, 1)
        if abs(row["prior_share"] - share) > slack:
            yield f"the share of {name} is {row['prior_share']:.2f}, not {share:.2f}"
        if np.abs(prior.cdf(row[["prior_lower", "prior_upper"]].to_numpy(float)) - [0.025, 0.975]).max() > 0.01:
            yield f"the prior's interval of {name} is wrong"


def false_tipping_points(truth, check, report, slack):
    """A tipping point must be within four errors of the truth, and no nearer step may flip the conclusion."""
    keys = [key for key in check.table.index if "." in key]
    for label in ("claim", "b"):
        row = check.conclusions.loc[label]
        nearest = np.log2(row["searched"])
        if key := row["tipping_key"]:
            error = float(re.search(rf"^\| {label} \| [^|]* \| {key} [^|]* \| (\S+) \|$", report, re.M)[1])
            ends = np.maximum(row["tipping_value"] + 4 * error * np.array([-1, 0, 1]), row["tipping_value"] / 4)
            margins = np.array([truth.margins(truth.at(key, x)[1])[label] for x in ends if x < 1 or key != "b.w"])
            if np.abs(margins).min() > 0.1 and not np.ptp(np.sign(margins), axis=0).any():
                yield f"{label} does not tip at {key} = {row['tipping_value']:.3g}"
            name, parameter = key.split(".")
            values = np.array([row["tipping_value"], truth.analysis.priors[name].value(parameter)])
            steps = np.log2(values / (1 - values)) / 2 if parameter == "w" else np.log2(values)
            nearest = min(nearest, np.ptp(steps))
        for key in keys:
            steps = [sign * step for step in np.arange(0.5, nearest - 0.1, 0.5) for sign in (1, -1)]
            if flipped := [step for step in steps if truth.flips(truth.along(key, step)[1], label, slack)]:
                yield f"{label} tips sooner than is said, at step {flipped[0]} of {key}"


def false_comfort(truth, check, described, slack):
    """Yield a text for each wrong "harmless", "holds" or "robust"."""
    for key in (key for key in check.table.index[check.table["finding"] == "harmless"] if "." in key):
        for step in (-1, 1):
            log_bayes_factor, masses = truth.along(key, step)
            moments = [(*truth.moments(truth.masses, name), truth.moments(masses, name)[0]) for name in "bs"]
            is_moved = any(abs(then - now) > 0.6 * sd for now, sd, then in moments)
            is_flipped = any(truth.flips(masses, label, slack) for label in ("claim", "b"))
            if (log_bayes_factor > -2.7 and (is_moved or is_flipped)) or log_bayes_factor * step > 3.3 * step > 0:
                yield f"{key} is not harmless at step {step}"
    claim = check.claims.loc["claim"]
    [margin] = truth.margins(truth.masses)["claim"]
    if claim["holds"] is not pd.NA and abs(margin) > slack and claim["holds"] != (margin > 0):
        yield "whether the claim holds is wrong"
    if claim["robust"] is not pd.NA:
        texts = [described.get(name, name) for name in check.scenarios.index[check.scenarios["counts"]][1:]]
        others = [truth.analysis.posterior(rebuilt(truth.analysis.priors, text))[1] for text in texts]
        if claim["robust"] and any(truth.flips(masses, "claim", slack / 2) for masses in others):
            yield "the claim is not robust"
        if not claim["robust"] and not any(truth.flips(masses, "claim", -slack / 2) for masses in others):
            yield "the claim is robust"


def as_fit(draws):
    variables = {
        name: (["chain", "draw", *["group"] * (values.ndim - 1)], values.reshape(4, -1, *values.shape[1:]))
        for name, values in draws.items()
    }
    return compat.container({"posterior": xr.Dataset(variables)})


def trial(kind, seed, start):
    """Return whether the check of one generated analysis is answered, and its false statements."""
    rng = np.random.default_rng(seed)
    analysis = kind(rng)
    cut, threshold = analysis.estimate - analysis.error * rng.uniform(0, 3), rng.choice([0.8, 0.9, 0.95])
    with warnings.catch_warnings(action="ignore"):
        check = pcv.check_priors(
            analysis.model(),
            None if start == "alone" else as_fit(analysis.draws(rng)),
            ["b", "s"],
            claims={"claim": lambda draws: draws["b"] > cut},
            threshold=threshold,
            method="reweight" if start.endswith("reweighting") else "auto",
            random_seed=seed,
            cores=1,
            progressbar=False,
        )
        report = check.report().replace("\\", "")
        truth, described = Truth(analysis, cut, threshold), dict(re.findall(r"^- (all weak): (.*)\.$", report, re.M))
        # A margin or a share from a few thousand draws has an error of about 0.05.
        slack = 0.2 if "importance sampling" in report else 0.1
        false = [
            *false_estimates(truth, check, described),
            *false_shares(truth, check, described, slack),
            *false_tipping_points(truth, check, report, slack),
            *false_comfort(truth, check, described, slack),
            *(["a sound fit is called wrong"] if "Your fit misses" in report else []),
        ]
    shown = check.estimates[check.estimates["scenario"].isin(["current", "all weak"])]
    is_answered = "unknown" not in set(check.table["finding"]) and shown["p_above"].notna().all()
    return is_answered, false, "/".join(prior.family for prior in analysis.priors.values())


def run(first=0, count=300):
    answered, wrong = 0, []
    for seed in range(first, first + count):
        kind, start, began = KINDS[seed % len(KINDS)], STARTS[seed % len(STARTS)], time.process_time()
        is_answered, false, priors = trial(kind, seed, start)
        answered, wrong = answered + is_answered, wrong + [seed] * bool(false)
        outcome = "answered" if is_answered else "unanswered"
        seconds = f"{time.process_time() - began:.1f} s"
        print(seed, kind.__name__, priors, start, outcome, seconds, *false[:3], sep=" | ", flush=True)
    print("With a false statement:", *wrong)
    print(f"{len(wrong)} with a false statement and {answered} answered, of {count}")


if __name__ == "__main__":
    run(*map(int, sys.argv[1:3]))
