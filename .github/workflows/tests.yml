name: tests

on:
  push:
    branches: [main]
  pull_request:

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        # Python 3.11 gets PyMC 5, and later ones get PyMC 6.
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      # A virtual environment keeps its programs in another folder on Windows.
      BIN: ${{ matrix.os == 'windows-latest' && 'Scripts' || 'bin' }}
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: The README's test command
        run: python -m venv .venv && .venv/$BIN/pip install ".[test]" && .venv/$BIN/pytest

  publishable:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install ".[docs]" build twine
      - run: sphinx-build -W docs docs/_build
      - run: python -m build && twine check --strict dist/*
