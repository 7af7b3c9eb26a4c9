"""``max_time`` and Ctrl-C. The clock is a fake, which moves only when a test moves it."""

import itertools
import signal
from concurrent.futures import Future, ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from support import QUICK, linear, noted, quietly, regression, regression_data, sweep

import pymc_priorcv as pcv
from pymc_priorcv.core import clock
from pymc_priorcv.engine.methods import costs, descent
from pymc_priorcv.engine.methods.groups import LatticeGroup
from pymc_priorcv.engine.sampling import nuts, step_methods
from pymc_priorcv.engine.sampling.runner import Runner, Task
from pymc_priorcv.model.graph import program
from pymc_priorcv.upstream import compat

X, Y = regression_data()
SCALES = [0.1, 0.3, 1, 3]
GRID = {"beta.sigma": SCALES}
#: Two chains this short run on NumPy, even for several fits.
SHORT = {"draws": 250, "tune": 100}


class FakeTime:
    def __init__(self, monkeypatch):
        self.now, self._monkeypatch = 0.0, monkeypatch
        monkeypatch.setattr(clock, "monotonic", lambda: self.now)

    def charge(self, owner, name, seconds, before=False):
        """Let each call of a function take so many seconds, at its end or its start. Returns the list of calls."""
        original, calls = getattr(owner, name), []

        def charged(*args, **options):
            calls.append(args)
            self.now += seconds if before else 0
            result = original(*args, **options)
            self.now += 0 if before else seconds
            return result

        self._monkeypatch.setattr(owner, name, charged)
        return calls


@pytest.fixture
def time(monkeypatch):
    return FakeTime(monkeypatch)


@pytest.fixture
def families_apart(monkeypatch):
    """As on a large model, where no two families share their lattices."""
    monkeypatch.setattr(costs, "most_neighbours", lambda conditional: 1)


def unknown_noise():
    """Each scale of the coefficients is a family of its own, with a lattice over the noise."""
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, 10, shape=3), pm.HalfNormal("noise", 2), observed=Y)
    return model


def simulate(rng):
    return {"y": X[:, 0] + rng.normal(size=len(Y))}


def problems(result):
    return list(result._view.problems[: len(result.table)])


@pytest.mark.parametrize("value", [0, -1, np.nan, True, "60", [5]])
def test_a_bad_value_is_refused_before_the_model_is_read(value):
    for call in (
        lambda: pcv.select_prior(None, {}, max_time=value),
        lambda: pcv.optimize_prior(None, {}, max_time=value),
        lambda: pcv.check_priors(None, max_time=value),
        lambda: pcv.simulation_study(None, {}, None, max_time=value),
    ):
        with pytest.raises(ValueError, match="max_time must be a positive number of seconds"):
            call()


@pytest.mark.parametrize(("method", "make"), [("integrate", unknown_noise), ("reweight", lambda: regression(X, Y))])
@pytest.mark.slow
def test_the_clock_has_no_say_without_a_limit_or_within_it(method, make, time):
    options = {"method": method, "max_fits": 2, **SHORT}
    expected, within = sweep(make(), GRID, **options), sweep(make(), GRID, max_time=1, **options)
    time.charge(program, "check_time", 1000)
    for result in (within, sweep(make(), GRID, **options)):
        pd.testing.assert_frame_equal(result.table, expected.table, check_exact=True)
        assert result.notes == expected.notes


@pytest.mark.slow
def test_finished_fits_are_scored_and_a_later_call_resumes(time, tmp_path):
    options = {"method": "refit", "checkpoint": tmp_path / "fits", "max_refits": 0, **SHORT}
    calls = time.charge(nuts, "sample", 30)
    with pytest.warns(pcv.PriorSelectionWarning) as caught:
        part = pcv.select_prior(regression(X, Y), GRID, max_time=55, **QUICK | options)
    message = "Stopped by max_time=55 after 60 s. Still to do, at least: 3 fits (about 90 s)"
    assert message in str(caught[0].message) and f"Partial:  {message}" in str(part)
    assert list(part.table["reliable"]) == [True, True, False, False]
    assert "stopped before the fits that it needs were made" in problems(part)[-1]
    part.save(tmp_path / "part.nc")
    assert message in str(pcv.load(tmp_path / "part.nc"))

    whole = sweep(regression(X, Y), GRID, **options)
    assert len(calls) == whole._view.data.attrs["fits"] and not noted(whole, "Stopped")
    assert list(whole.table["loo"][:2]) == list(part.table["loo"][:2])
    assert part.idata(3) is not None


def test_a_running_fit_is_cancelled(time):
    time.charge(nuts, "check_time", 1, before=True)
    result = sweep(regression(X, Y), GRID, max_time=2.5, draws=1_000_000, tune=10_000, method="reweight")
    assert time.now == 3 and noted(result, "1 fit. No such work was finished")
    assert not result.table["reliable"].any() and not noted(result, "failed")


@pytest.mark.slow
def test_a_fit_by_step_methods_is_cancelled(time):
    with pm.Model() as model:
        pm.Normal("y", pm.Poisson("k", 3), 1, observed=Y + 3)
    time.charge(step_methods, "check_time", 1, before=True)
    result = sweep(model, {"k.mu": [2, 4]}, max_time=10)
    assert time.now == 10 and noted(result, "1 fit")


@pytest.mark.slow
@pytest.mark.skipif(not compat.SLICE_IS_UNBOUNDED, reason="this PyMC bounds it by itself")
def test_a_slice_sampler_gives_up_on_an_improper_posterior(monkeypatch):
    level = wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.asarray(np.tanh(x)))
    with pm.Model() as model:
        pm.Normal("y", level(pm.Flat("x")), 1, observed=pm.Data("data", np.array([0.9, 1.1, 1.0])))
        pm.Potential("prior", pm.Data("weight", 0.0) * level(model["x"]))
    monkeypatch.setattr(step_methods, "_SLICE_STEPS", 1000)
    result = sweep(model, {"weight": [0.0]}, max_fits=1)
    assert noted(result, "max slicer iters")


def test_the_families_that_were_finished_stand(time, families_apart):
    whole = sweep(unknown_noise(), GRID, method="integrate")
    time.charge(LatticeGroup, "finish", 10)
    part = sweep(unknown_noise(), GRID, method="integrate", max_time=19)
    # The middle of the grid comes first. The current prior is the third that is missed.
    assert list(part.table["reliable"]) == [False, True, True, False]
    assert list(part.table["loo"][1:3]) == list(whole.table["loo"][1:3])
    assert noted(part, "3 candidates (about 30 s)") and "stopped before it was scored" in problems(part)[-1]


def test_lattices_that_were_not_refined_to_the_end_are_not_trusted(time):
    with pm.Model() as model:
        pm.Normal("y", pm.HalfCauchy("tau", 1) * pm.Normal("z", shape=30), pm.HalfNormal("noise"), observed=Y)
    time.charge(LatticeGroup, "assess", 1)
    result = sweep(model, {"tau.beta": [0.1, 1]}, method="integrate", max_time=0.5, quantities=["tau"])
    assert np.isfinite(result.table["loo"]).all() and not result.table["reliable"].any()
    assert "stopped before its integration was refined and checked" in problems(result)[0]
    assert result.estimates["mean"].isna().all()


def test_a_study_keeps_whole_data_sets_only(time, families_apart, tmp_path):
    options = {"datasets": 4, "test_size": 30, "method": "integrate"}
    whole = quietly(pcv.simulation_study, regression(X, Y), {"beta.sigma": [0.3, 1]}, simulate, **options)
    time.charge(LatticeGroup, "finish", 10)
    options["checkpoint"] = tmp_path
    part = quietly(pcv.simulation_study, regression(X, Y), {"beta.sigma": [0.3, 1]}, simulate, max_time=45, **options)
    assert noted(part, "2 data sets (about 40 s)") and len(list(tmp_path.glob("*.npz"))) == 2
    assert part.scores.equals(whole.scores[:2])
    resumed = quietly(pcv.simulation_study, regression(X, Y), {"beta.sigma": [0.3, 1]}, simulate, **options)
    assert resumed.scores.equals(whole.scores)


def test_a_search_falls_back_on_its_coarse_pass(time):
    time.charge(descent, "minimise", 100, before=True)
    result = quietly(pcv.optimize_prior, regression(X, Y), {"beta.sigma": (0.05, 5)}, method="integrate", max_time=50)
    assert noted(result, "coarse pass") and noted(result, "1 descent") and result.table["reliable"].all()
    scales = [result._view.values(row)["beta.sigma"] for row in range(len(result.table))]
    np.testing.assert_allclose(len(Y) * result.table["loo"], linear(X, Y, scales)[0], rtol=1e-6)


#: Each of these calls is stopped at so many places.
STOPS = 4
CALLS = {
    "integrate": lambda **more: sweep(unknown_noise(), GRID, method="auto", cv=3, **more),
    "reweight": lambda **more: sweep(regression(X, Y), GRID, include=["free_energy"], max_fits=3, **SHORT | more),
    "waicrs": lambda **more: sweep(regression(X, Y), GRID, criterion="waicrs", **more),
    "search": lambda **more: quietly(
        pcv.optimize_prior, regression(X, Y), {"beta.sigma": (0.1, 3)}, method="auto", **more
    ),
    "search by waicr": lambda **more: quietly(
        pcv.optimize_prior, regression(X, Y), {"beta.sigma": (0.5, 9)}, criterion="waicr", **more
    ),
    "check": lambda **more: quietly(pcv.check_priors, unknown_noise(), method="auto", **more),
    "study": lambda **more: quietly(
        pcv.simulation_study, regression(X, Y), GRID, simulate, method="auto", datasets=2, test_size=30, **more
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", CALLS)
def test_a_call_can_be_stopped_anywhere(route, time, monkeypatch):
    """A second passes at each evaluation of a graph in this thread, and the call is stopped at some evenly spaced."""

    def tick():
        time.now += bool(clock._LIMITS.get())
        clock.check_time()

    monkeypatch.setattr(program, "check_time", tick)
    whole = CALLS[route]()
    for limit in np.linspace(0.5, time.now - 1, STOPS):
        start = time.now
        part = CALLS[route](max_time=limit)
        assert str(part) and part.plot() is not None
        plt.close("all")
        if not noted(part, "Stopped by max_time"):
            pd.testing.assert_frame_equal(part.table, whole.table)
        assert time.now - start < 1.2 * limit + 10
        if route in ("integrate", "waicrs"):
            reliable = part.table["reliable"]
            assert list(part.table.iloc[:, 0][reliable]) == list(whole.table.iloc[:, 0][reliable])


def press_ctrl_c(monkeypatch, at, times):
    original, calls = nuts.sample, itertools.count(1)

    def sample(density, job):
        if next(calls) == at:
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
        return original(density, job)

    monkeypatch.setattr(nuts, "sample", sample)


@pytest.fixture
def usual_handler():
    """A shell starts a job in the background with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_ctrl_c_returns_what_is_finished(usual_handler, monkeypatch, capfd):
    press_ctrl_c(monkeypatch, at=3, times=1)
    result = sweep(regression(X, Y), GRID, method="refit", **SHORT)
    assert list(result.table["reliable"]) == [True, True, False, False]
    assert noted(result, "Stopped by Ctrl-C") and "Ctrl-C again" in capfd.readouterr().err


def test_a_second_ctrl_c_aborts(usual_handler, monkeypatch):
    press_ctrl_c(monkeypatch, at=1, times=2)
    with pytest.raises(KeyboardInterrupt):
        sweep(regression(X, Y), GRID, **SHORT)


def test_a_program_keeps_its_own_handler_and_a_thread_needs_none(usual_handler):
    def handler_within():
        with clock.Clock().catching_ctrl_c():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_within).result() is signal.default_int_handler
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert handler_within() is signal.SIG_IGN
    signal.signal(signal.SIGINT, signal.default_int_handler)


def test_an_executor_is_not_waited_for_and_its_workers_give_up(time):
    class OneAtOnce:
        """Finishes the first task, starts the second, and never the third."""

        def __init__(self):
            self.futures = []

        def submit(self, function, *args):
            self.futures.append(future := Future())
            if len(self.futures) < 3:
                future.set_result(function(*args))
            return future

    def work(_, seconds):
        for _ in range(seconds):
            time.now += 1
            clock.check_time()
        return {"seconds": np.array(seconds)}

    executor = OneAtOnce()
    runner = Runner(executor, clock=clock.Clock(10))
    results = runner.run([Task("", work, None, seconds) for seconds in (4, 1000, 1)])
    assert list(results) == [0] and time.now == 10 and executor.futures[2].cancelled()
    assert runner.clock.missed["fit"] == 2 and not runner.warnings()


def test_new_work_ends_early_if_scoring_it_would_outlast_the_grace(time):
    timer = clock.Clock(100)
    timer.reserve(20)
    assert timer.remaining == 100
    timer.reserve(50)
    assert timer.remaining == 70


def test_the_display_shows_the_leader_as_plain_text(monkeypatch, capsys):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("[red]b", 0, 10, shape=3), 1, observed=Y)
    frames, show = [], Runner.show

    def record(runner, lines):
        show(runner, lines)
        with runner._display.console.capture() as capture:
            runner._display.console.print(runner._display.get_renderable())
        frames.append(capture.get())

    monkeypatch.setattr(Runner, "show", record)
    result = sweep(model, {"[red]b.sigma": SCALES}, method="integrate", progressbar=True)
    assert f"Leading so far: [red]b.sigma = {result.best['[red]b.sigma']:g}" in frames[-2]
    assert "Leading" not in capsys.readouterr().err
