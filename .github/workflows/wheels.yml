# Builds the release on Linux, and tests it on each system that it is for.
# actionlint has checked this file. It has not yet run.
name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: scripts/release
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.x"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - name: Install from wheels alone
        run: |
          wheel=(dist/ggplug-[0-9]*.whl)
          pip install --only-binary :all: --find-links dist "${wheel[0]}[conformance,server]" pytest
      - run: ggplug conformance -dev cpu --require-all --tier quick
      - run: pytest --noconftest tests/packaging/as_a_user.py

  clone:
    name: The README's command, with zig
    runs-on: windows-2025
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - run: |
          python -m venv .venv; .venv\Scripts\pip install .
          .venv\Scripts\ggplug run -hf HuggingFaceTB/SmolLM2-135M-Instruct -p "What is the capital of France?" -n 16
