"""The README, the docs and the notebooks run, and the layers hold."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import BLOCK, ROOT, run_page

import pymc_priorcv as pcv
from pymc_priorcv.upstream import compat

PAGES = [page for page in sorted(ROOT.glob("docs/**/*.md")) if BLOCK.search(page.read_text("utf-8"))]
#: A module imports only from its own entry and from earlier rows. The longest prefix of its name decides its entry.
LAYERS = [
    ["core"],
    ["upstream"],
    ["numerics"],
    ["model.graph", "output"],
    ["model.editing"],
    ["model.density"],
    ["model"],
    ["watanabe", "engine.targets"],
    ["engine.problem"],
    ["engine.sampling", "engine.surface"],
    ["engine.conditionals"],
    ["engine.points"],
    ["engine.scoring"],
    ["engine.planning"],
    ["engine.methods"],
    ["engine"],
    ["validating"],
    ["selecting"],
    ["checking"],
    ["comparing"],
    [""],
]


@pytest.mark.slow
def test_the_readme_prints_what_it_shows(capsys):
    run_page(ROOT / "README.md")
    shown = re.findall(r"^```text\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
    number, printed, shown = re.compile(r"-?\d+(?:\.\d+)?"), capsys.readouterr().out, "".join(shown)
    assert number.sub("#", printed).split() == number.sub("#", shown).split()
    # The last digits are within the numerical error, and differ between versions of PyMC.
    ours, theirs = ([float(x) for x in number.findall(text)] for text in (printed, shown))
    assert ours == pytest.approx(theirs, rel=0.05, abs=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_priorcv.PriorSelectionWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "marketing-mix"], ids=lambda page: page.stem)
def test_a_page_runs_as_it_stands(page, tmp_path, monkeypatch):
    """test_neighbours.py runs the page on marketing."""
    if page.stem == "bambi":
        pytest.importorskip("bambi")
    monkeypatch.chdir(tmp_path)
    kinds = pcv.PriorCheck | pcv.Validation | pcv.PriorSelection | pcv.Comparison | pcv.BayesFactor
    results = [x for x in run_page(page).values() if isinstance(x, kinds)]
    assert results
    for result in results:
        is_check = isinstance(result, pcv.PriorCheck)
        assert (result.table["finding"] != "unknown" if is_check else result.table["reliable"]).all()


@pytest.mark.slow
def test_the_worked_example(tmp_path):
    done = subprocess.run([sys.executable, "-m", "pymc_priorcv"], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"Best: +beta.sigma = 0\.[1-4]", done.stdout), done.stderr
    assert re.search("Estimate: +link to NASDAQ", done.stdout) and re.search("Held out: +48 observations", done.stdout)
    assert (tmp_path / "prior_selection.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/gallery/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_at_reduced_size(path, tmp_path, monkeypatch):
    if not compat.PYMC_6 and path.name[0] != "1":
        pytest.skip("the notebooks are made on PyMC 6")
    notebook = nbformat.read(path, 4)
    assert any("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))
    monkeypatch.setenv("PRIORCV_QUICK", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


def layer(module):
    entries = [(entry, row) for row, names in enumerate(LAYERS) for entry in names]
    return max((x for x in entries if f"{module}.".startswith(f"{x[0]}.") or not x[0]), key=lambda x: len(x[0]))


def imported(path, module):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module.split(".")[: -node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def test_each_layer_imports_only_from_those_before_it():
    for path in (ROOT / "pymc_priorcv").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        entry, row = layer(module.removeprefix("pymc_priorcv."))
        for name in (name for name in imported(path, module) if name.startswith("pymc_priorcv")):
            other, other_row = layer(name.removeprefix("pymc_priorcv."))
            assert other == entry or other_row < row, f"{module} imports {name}"
