"""`python -m mlx_indexing info | selftest | bench [op ...] | run [-m module | script] ...`."""

import argparse
import sys

from mlx_indexing import selftest
from mlx_indexing.patching import run


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m mlx_indexing")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, device, vector level and threads")
    commands.add_parser("selftest", help="check every kernel that this machine can run")
    commands.add_parser("bench", help="time the ops beside other libraries", add_help=False)
    commands.add_parser("run", help="run an unchanged program under the patch", add_help=False)
    if argv[:1] == ["run"]:
        return run.main(argv[1:])
    if argv[:1] == ["bench"]:
        # It loads PyTorch, JAX and mlx-lm, which the other commands must do without.
        from mlx_indexing import bench

        return bench.main(argv[1:])
    command = parser.parse_args(argv).command
    print(selftest.info())
    return selftest.run() if command == "selftest" else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
