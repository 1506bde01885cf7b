#!/usr/bin/env bash
# Builds a copy of the package with AddressSanitizer and UBSan, and runs the CPU tests on it.
# Needs Linux, GCC, and an environment with the `test` extra. Arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
copy=$root/build/sanitize

pip install -q --target "$copy/programs" --upgrade "cmake>=3.27"
export PATH=$copy/programs/cmake/data/bin:$PATH
cmake -S "$root" -B "$copy/objects" -DPython_EXECUTABLE="$(command -v python)" \
  -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$copy/mlx_indexing" \
  -DCMAKE_CXX_FLAGS="-O1 -w -fsanitize=address,undefined -fno-sanitize-recover=all"
cmake --build "$copy/objects" --parallel "$(nproc)"
cp -r "$root"/{tests,tools,metal_kernels,csrc,pyproject.toml} "$copy"
(cd "$root" && git ls-files mlx_indexing | xargs cp --parents -t "$copy")

cd "$copy"
# libstdc++ is preloaded so that the sanitizer sees exceptions. Python itself leaks at exit.
export LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=$copy
python -m pytest -n auto -m "not (metal or cuda or neon or model or slow or checkout or resources)" "$@"
