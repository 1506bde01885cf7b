name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # PyPI's PyTorch for Linux brings gigabytes of CUDA.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      # Without a GPU the tests above would pass on the CPU kernels alone.
      - if: runner.os == 'macOS'
        run: |
          pip install mlx
          python -c "import mlx.core as mx; assert mx.metal.is_available(); mx.eval(mx.ones(2) + 1)"

  install:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv && python -m tools.check_installs

  # The tests on the oldest MLX, and every week on whatever is newest.
  other-mlx:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-26]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run ${{ github.event_name == 'schedule' && 'latest' || 'oldest' }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  wheels:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install cibuildwheel && cibuildwheel --output-dir dist
      # On the runner, because MLX does not load in the manylinux image.
      - run: pip install dist/*-cp311-*.whl
      - run: python -m mlx_indexing selftest
        working-directory: ${{ runner.temp }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist
