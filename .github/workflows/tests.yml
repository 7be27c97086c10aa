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
  # The same tests everywhere. On macOS tests/backends/coreml uses Core ML itself, and on Windows `all` brings DirectML.
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-14, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      # Hosted Windows runners have only a software adapter.
      WEBNN_NATIVE_ALLOW_SOFTWARE_GPU: ${{ matrix.os == 'windows-latest' && '1' || '0' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: python -m pip install -e ".[all,dev]"
      - run: python -m webnn_native info
      # The tests skip a runtime that is missing, so a broken install has to fail here.
      - name: Check that Core ML is available
        if: runner.os == 'macOS'
        run: python -c "import webnn_native; webnn_native.create_context(backend='coreml', device='cpu')"
      - run: python -m pytest -ra
      - name: Check every claimed limit on Core ML
        if: ${{ !cancelled() && runner.os == 'macOS' && matrix.python == '3.13' }}
        run: python -m tests.backends.coreml.claims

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
