"""Run the benchmarks and print their tables. With no names, run them all."""

import argparse
import logging
import warnings

from . import (
    accuracy,
    deadlines,
    evaluator,
    everyday,
    factors,
    generated,
    held_out,
    lags,
    leaving_out,
    memory,
    planted,
    samplers,
    scaling,
    speed,
    statements,
    studies,
)

PARTS = {
    "everyday": everyday.run,
    "speed": lambda: speed.run(speed.SMALL, warm_calls=3),
    "scaling": scaling.run,
    "accuracy": accuracy.run,
    "generated": lambda: generated.run(12000, 300),
    "curved": lambda: generated.run(2000, 300, "auto", "curved"),
    "folds": lambda: [generated.run(first, 70, method, "folds") for first, method in ((0, "auto"), (100, "reweight"))],
    "held_out": lambda: [held_out.run(12400, 68, "alone"), held_out.run(12600, 34, "fit")],
    "leaving_out": leaving_out.run,
    "lags": lags.run,
    "samplers": samplers.run,
    "planted": planted.run,
    "statements": lambda: statements.run(4000, 300),
    "factors": lambda: factors.run(0, 200),
    "comparing": lambda: [factors.costs(), factors.cost_of_comparing()],
    "checks": lambda: speed.run(speed.CHECKS, warm_calls=3),
    "deadlines": deadlines.run,
    "study": studies.slides,
    "overfitting": studies.overfitting,
    "memory": memory.run,
    "evaluator": evaluator.run,
    "large": lambda: speed.run(speed.LARGE, warm_calls=0),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PARTS))
names = parser.parse_args().names or list(PARTS)
if unknown := set(names) - set(PARTS):
    parser.error(f"unknown {sorted(unknown)}; choose from {list(PARTS)}")
warnings.simplefilter("ignore")
logging.getLogger("pymc").setLevel(logging.ERROR)
for name in names:
    print(f"\n## {name}\n", flush=True)
    PARTS[name]()
