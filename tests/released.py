"""A user's program, written for the release ced08d7. It uses public names only, and must not be updated.

Run as a script with that release installed, once on each PyMC stack, it writes the fixtures of test_released.py.
"""

import inspect
import json
import shutil
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_priorcv as pcv

DATA = Path(__file__).parent / "data"
STACK = f"pymc{pm.__version__[0]}"

#: The last observation is an outlier, whose leave-out posterior needs a fit of its own.
Y = np.array([0.3, -0.4, 1.1, 0.6, 0.2, 0.9, -0.1, 0.5, 1.4, 9.0])
SCALES = [0.05, 0.3, 1, 3]
GRID = {"m.sigma": SCALES}
QUIET = {"random_seed": 1, "progressbar": False}
SHORT = QUIET | {"draws": 200, "tune": 150, "chains": 2, "cores": 1, "target_accept": 0.8, "max_refits": 100}


def normal_mean(y=Y):
    with pm.Model(coords={"day": pd.date_range("2020-01-01", periods=len(y))}) as model:
        pm.Normal("y", pm.Normal("m", 0, 1), 1, observed=y, dims="day")
    return model


def with_data(scale=1.0):
    with pm.Model() as model:
        x, y = pm.Data("x", np.linspace(0.5, 1.5, 9)), pm.Data("seen", Y[:9])
        pm.Normal("y", x * pm.Normal("m", 0, scale), 1, observed=y, shape=x.shape)
    return model


def simulate(rng):
    return {"y": rng.normal(1, 1, len(Y))}


def checkpointed(name, folder):
    """The call that wrote the checkpoint of this name."""
    options = SHORT | {"method": "reweight", "checkpoint": folder}
    if name == "study":
        return pcv.simulation_study(normal_mean(), {"m.sigma": [0.3, 3]}, simulate, datasets=2, **options)
    folds = [(np.arange(5), np.arange(5, 10)), (np.arange(5, 10), np.arange(5))]
    return pcv.select_prior(normal_mean(), GRID, cv=folds if name == "folds" else None, **options)


def sampled():
    return pcv.select_prior(normal_mean(Y[:9]), GRID, include=["free_energy", "waicrs"], method="reweight", **SHORT)


def forecasts():
    return pcv.select_prior(normal_mean(), GRID, cv=pcv.future(start=4, horizon=2, step=1, time="day"), **QUIET)


def every_option():
    with ThreadPoolExecutor(1) as pool, tempfile.TemporaryDirectory() as folder:
        return pcv.select_prior(
            model=with_data(),
            grid=[{"m.sigma": 0.1}, {"m.sigma": 0.5, "m.mu": 0.5}, {"m.sigma": 3}],
            criterion="loo",
            include=["free_energy"],
            method="integrate",
            var_names=["y"],
            groups=np.arange(9) // 3,
            cv=3,
            quantities={"twice": lambda posterior: 2 * posterior["m"]},
            holdout={"x": np.ones(4), "seen": np.array([0.1, 0.8, 0.4, 1.0])},
            log_normalizer=lambda candidate: 0.0,
            max_fits=10,
            executor=pool,
            checkpoint=folder,
            **SHORT,
        )


def from_a_fit():
    model = normal_mean(Y[:9])
    idata = pcv.select_prior(model, GRID, **SHORT).idata("current")
    return pcv.select_prior(model, {"m.sigma": pcv.times([0.7, 1, 1.5])}, idata=idata, max_fits=0, **SHORT)


def families():
    priors = [pm.Normal.dist(0, 0.1), pm.StudentT.dist(4, mu=0, sigma=1)]
    return pcv.select_prior(normal_mean(Y[:9]), {"m": priors}, method="refit", **SHORT)


def asymptotic():
    model = normal_mean(np.random.default_rng(0).normal(0.5, 1, 100))
    return pcv.select_prior(model, {"m.sigma": [0.5, 1, 3]}, criterion="waicr", method="asymptotic", **QUIET)


def from_a_function():
    return pcv.select_prior(with_data, {"scale": [0.1, 0.5, 3]}, criterion="waic", **QUIET)


def search():
    return pcv.optimize_prior(model=normal_mean(Y[:9]), bounds={"m.sigma": (0.05, 3)}, criterion="iscv", **QUIET)


def check():
    return pcv.check_priors(model=normal_mean(), idata=None, quantities=["m"], **QUIET)


def study():
    options = {"datasets": 2, "test_size": 20, "include": ["waicrs"], "reference": {"m.sigma": 0.3}}
    return pcv.simulation_study(model=normal_mean(), grid=GRID, simulate=simulate, **options, **QUIET)


CALLS = [sampled, forecasts, every_option, from_a_fit, families, asymptotic, from_a_function, search, check, study]
SAVED = {"format2": sampled, "format2-forecasts": forecasts}
CHECKPOINTS = ["sweep", "folds", "study"]

#: By class, how a program uses each member.
USES = {
    pcv.PriorSelection: {
        "best": lambda result: result.best,
        "table": lambda result: result.table,
        "diagnostics": lambda result: result.diagnostics,
        "estimates": lambda result: result.estimates,
        "notes": lambda result: result.notes,
        "expansion": lambda result: result.expansion,
        "best_model": lambda result: result.best_model,
        "model": lambda result: result.model(candidate=0),
        "code": lambda result: result.code(candidate="best"),
        "report": lambda result: result.report(),
        "compare": lambda result: result.compare(max_rows=2),
        "elpd": lambda result: result.elpd(candidate=0),
        "plot": lambda result: result.plot(criteria=["waicr"], ax=None),
        "plot_diagnostics": lambda result: result.plot_diagnostics(key=None, ax=None),
        "plot_paths": lambda result: result.plot_paths(var_names=["m"], key=None, ax=None),
        "plot_pointwise": lambda result: result.plot_pointwise(first=0, second=1, ax=None),
    },
    pcv.PriorCheck: {
        "table": lambda result: result.table,
        "untested": lambda result: result.untested,
        "notes": lambda result: result.notes,
        "sweep": lambda result: result["m.sigma"].table,
        "plot": lambda result: result.plot(ax=None),
    },
    pcv.PriorStudy: {
        "table": lambda result: result.table,
        "choices": lambda result: result.choices,
        "scores": lambda result: result.scores,
        "notes": lambda result: result.notes,
        "plot": lambda result: result.plot(ax=None),
    },
}


def outline(value):
    """What a program can rely on in a value: its type, and the names and kinds of its parts."""
    parts = []
    if isinstance(value, pd.DataFrame):
        parts = [f"{name}: {'text' if dtype.kind in 'OUT' else dtype.kind}" for name, dtype in value.dtypes.items()]
    elif isinstance(value, xr.Dataset):
        parts = [f"{name}: {variable.dims}" for name, variable in value.items()]
    elif isinstance(value, xr.DataArray):
        parts = [*value.dims, *value["criterion"].to_numpy().tolist()]
    elif isinstance(value, dict):
        parts = list(value)
    return ["str" if isinstance(value, str) else type(value).__name__, *parts]


def outlines(result):
    """The outline of each member that this result has."""
    found = {"printed": outline(str(result))}
    for name, use in USES[type(result)].items():
        try:
            value = use(result)
        except ValueError:
            continue
        if value is not None:
            found[name] = outline(value)
    return found


def contents(result):
    """All that a saved result holds, as JSON."""
    frames = {name: getattr(result, name) for name in ("table", "diagnostics", "estimates")}
    return {
        "frames": {name: json.loads(frame.to_json(double_precision=12)) for name, frame in frames.items()},
        "best": result.best,
        "notes": result.notes,
        "printed": str(result),
        "report": str(result.report()),
    }


def signatures():
    """Every public name, with its parameters if it can be called. A class's constructor is not public."""
    found = {name: getattr(pcv, name) for name in pcv.__all__}
    for cls in USES:
        found |= {f"{cls.__name__}.{name}": member for name, member in vars(cls).items() if not name.startswith("_")}
    return {name: parameters(value) if inspect.isfunction(value) else [] for name, value in found.items()}


def parameters(function):
    return [f"{x.kind.name} {x.replace(annotation=x.empty)}" for x in inspect.signature(function).parameters.values()]


def write_fixtures():
    record = {"signatures": signatures(), "outlines": {call.__name__: outlines(call()) for call in CALLS}, "saved": {}}
    for name, call in SAVED.items():
        result = call()
        result.save(DATA / f"{name}-{STACK}.nc")
        record["saved"][name] = contents(result)
    (DATA / f"released-{STACK}.json").write_text(json.dumps(record) + "\n")

    folder = DATA / f"checkpoint2-{STACK}"
    shutil.rmtree(folder, ignore_errors=True)
    for name in CHECKPOINTS:
        checkpointed(name, folder / name)


if __name__ == "__main__":
    matplotlib.use("agg")
    warnings.simplefilter("ignore")
    write_fixtures()
