name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The same tests everywhere. On macOS tests/backends/coreml uses Core ML itself. DirectML does not run here: hosted
  # Windows runners have only a software adapter, which ONNX Runtime does not list. `.ci/windows` tests it.
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-15, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: python -m pip install -e ".[all,dev]"
      - run: python -m webnn_native info
      # The tests skip a runtime that is missing, so a broken install has to fail here.
      - name: Check that Core ML has a GPU
        if: runner.os == 'macOS'
        run: python -c "import webnn_native as w; w.create_context(backend='coreml', device='gpu', fallback=False)"
      - run: python -m pytest -ra
      - name: Check every claimed limit on Core ML's CPU and GPU
        if: ${{ !cancelled() && runner.os == 'macOS' && matrix.python == '3.13' }}
        run: python -m tests.backends.coreml.claims cpu gpu

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m pip install -e ".[all,dev]"
      - run: ruff format --check
      - run: ruff check
      - run: mypy
      - run: lint-imports
