name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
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

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-26]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.os }}
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
      ARCHFLAGS: -arch arm64
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install build && python -m build
      - run: pip install dist/*.whl
      - run: python -m mlx_indexing selftest
        working-directory: ${{ runner.temp }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}-${{ matrix.python }}
          path: dist
