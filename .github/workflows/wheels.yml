name: Wheels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-26, windows-2022]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os != 'Windows'
        run: pipx run cibuildwheel --output-dir dist
      - if: runner.os == 'Windows'
        run: pip wheel --no-deps --wheel-dir dist .
      - name: Check that python.org's universal2 Python builds the kernels too
        if: runner.os == 'macOS'
        run: |
          pip wheel --no-deps --wheel-dir from-source .
          unzip -l from-source/*.whl | grep kernels/_neon
      - name: Install the wheel
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$(echo dist/*.whl)[server]" hypothesis pytest
      - name: Test it, with the source out of the way
        run: |
          rm -r specdec fairseq_plugins
          pytest tests/project/test_installed.py tests/loaders/test_families.py tests/decoding/test_native_step.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
