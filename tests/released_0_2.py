"""A user's program, written for the release 09b4c78. It uses public names only, and must not be updated.

Run as a script with that release installed, it writes the folder of fixtures that test_released.py opens.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_priorcv as pcv

FOLDER = Path(__file__).parent / "data" / "0.2.0"
Y = np.array([0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 7.0])
QUIET = {"random_seed": 1, "progressbar": False}
SHORT = QUIET | {"method": "reweight", "draws": 200, "tune": 150, "chains": 2, "cores": 1}
FRAMES = {
    "sweep": ["table", "diagnostics", "estimates"],
    "check": ["table", "conclusions", "estimates"],
    "validation": ["table", "scores", "influence"],
}


def model():
    with pm.Model() as result:
        pm.Normal("y", pm.Normal("m", 0, 0.7), 1, observed=Y)
    return result


def call(name, **options):
    if name == "sweep":
        return pcv.select_prior(model(), {"m.sigma": [0.3, 1, 3]}, null=0.5, **options)
    if name == "check":
        return pcv.check_priors(model(), scenarios={"sceptical": {"m.sigma": 0.2}}, **options)
    return pcv.cross_validate(model(), **options)


def frames(name, result):
    return {title: json.loads(getattr(result, title).to_json(double_precision=12)) for title in FRAMES[name]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir()
    record = {}
    for name in FRAMES:
        result = call(name, **QUIET)
        result.save(FOLDER / f"{name}.nc")
        record[name] = frames(name, result)
        record[f"{name}, sampled"] = json.loads(call(name, checkpoint=FOLDER / name, **SHORT).table.to_json())
    (FOLDER / "frames.json").write_text(json.dumps(record) + "\n")
