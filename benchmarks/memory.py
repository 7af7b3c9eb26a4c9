"""Peak memory over repeated calls."""

import resource

from . import cases, contenders


def run(calls=30):
    case = cases.regression()
    for call in range(1, calls + 1):
        contenders.reweight(case, case.grid(40), call)
        if call % 10 == 0:
            print(f"after {call} calls: peak resident size {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,} kB")
