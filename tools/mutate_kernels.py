"""Deletes each barrier and bounds check of the Metal kernels in turn, and sees whether a case of
corner_cases.py fails. No file changes: `python -m tools.mutate_kernels [FILE ...]`.
"""

import multiprocessing
import re
import sys
from typing import NamedTuple

from mlx_indexing._metal_sources import KERNELS, SHARED, library_source
from tools.corner_cases import CASES, check
from tools.emulator import Emulator
from tools.msl.build import CompileError
from tools.stand_ins import Emulated

TIMEOUT = 60
SURVIVES, INVALID = -1, -2

_BALANCED = r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))"
_TERM = r"(?:[\w.]+|\([\w. +]+\))"
_SUM = rf"{_TERM}(?: [-+*/] {_TERM})*"
_LIMIT = (
    r"(?:[\w.]+(?:\.|->))?(?:count|length|end|size|positions|slots|rows|tiles|spans|k|kept|listed|"
    r"capacity|offsets|vocabulary|x)\b(?: [*/] [\w.]+)?"
)
# Each pattern, and what stands in its place once the check is gone.
RULES = [
    (r"\b(threadgroup|simdgroup)_barrier\([^)]*\)", ""),
    (rf"{_SUM} >= {_LIMIT}(?=\) (return|continue))", "false"),
    (r"cell >= cell_count\(args\)(?: \* args\.copies)?", "false"),
    (rf"(?:(?<=if \()|(?<=&& )|(?<== )|(?<=return )){_SUM} < {_LIMIT}(?=\)| \?| &&)", "true"),
    (r"\b(position|row|winner|(range\.)?begin) < 0\b|\broom <= 0\b", "false"),
    (r"\b(piece\.)?first > 0\b|(?<=&& )[\w.]*present != 0", "true"),
    (r"[\w.\[\]]+ == kNoSlot", "false"),
    (r"\w+ != kNoSlot", "true"),
    (r"has_bit\([^(),]*(wanted|present|inside|taken|members), \w( - 1)?\)", "true"),
    (r"(?<=&= )(keys\.)?present|(?<=& )keys\.present", "~0U"),
    (rf"within<(\w+)>\((?!k\w+\)){_BALANCED}*\)", r"within<\1>(\1)"),
    (rf"\bmin\(({_BALANCED}+?), {_LIMIT}(?: - 1)?\)", r"(\1)"),
    (r"[\w.]*wanted == within<\w+>\(\w+\)|keys\.present == ~0U|(?<=&& )is_aligned", "true"),
    (r"\b(i|span|item\.remainder) == 0(?= \?| \|\|)", "false"),
    (r"\bmin\(end - tile, (uint\(kTile\))\)", r"\1"),
    (r"\bmin\(room, count\)", "count"),
    (rf"(?<!bool )\b(is_inside|is_valid_offset)\({_BALANCED}*\)", "true"),
]


class Mutant(NamedTuple):
    place: str
    before: str
    after: str


def mutants(path):
    text = path.read_text()
    # What follows the last include appears unchanged in every library that holds the file.
    start = text.index("\n", max(text.rfind("#include"), text.find("#pragma once")))
    for pattern, replacement in RULES:
        for match in re.compile(pattern).finditer(text, start):
            line = text.count("\n", 0, match.start()) + 1
            after = text[start : match.start()] + match.expand(replacement) + text[match.end() :]
            yield Mutant(f"{path.name}:{line}: {match[0]}", text[start:], after)


def libraries_of(case):
    executor = Emulated()
    check(case, executor)
    return {dispatch["library"] for plan in executor.plans for dispatch in plan["dispatches"]}


def try_cases(mutant, cases, progress):
    def source_of(library):
        return library_source(library).replace(mutant.before, mutant.after)

    emulator = Emulator(source_of)
    try:
        for index, (case, libraries) in enumerate(cases):
            progress.value = index
            for library in libraries:
                emulator.compile(library)
            check(case, Emulated(emulator=emulator))
    except CompileError as error:
        print(error, file=sys.stderr)
        progress.value = INVALID
    except Exception:
        return
    else:
        progress.value = SURVIVES


def verdict(mutant, cases):
    """The position of the case that fails, or SURVIVES or INVALID, and whether time ran out."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tools.corner_cases"])
    progress = context.Value("i", INVALID)
    # A kernel without its guard may never end, which counts as a failure.
    process = context.Process(target=try_cases, args=(mutant, cases, progress))
    process.start()
    process.join(TIMEOUT)
    timed_out = process.is_alive()
    process.kill()
    return progress.value, timed_out


def main(names):
    paths = [*sorted(KERNELS.glob("*.*[hl]")), SHARED / "bounds.h"]
    cases = [(case, libraries_of(case)) for case in CASES]
    total = survivors = 0
    for path in paths:
        for mutant in mutants(path) if path.name in names or not names else ():
            chosen = [
                (case, libraries)
                for case, libraries in cases
                if any(mutant.before in library_source(name) for name in libraries)
            ]
            position, timed_out = verdict(mutant, chosen)
            total += 1
            if position < 0:
                survivors += 1
                print(
                    f"{mutant.place}: {'SURVIVES' if position == SURVIVES else 'INVALID'}",
                    flush=True,
                )
                continue
            print(f"{mutant.place}: {'hangs' if timed_out else 'fails'} {chosen[position][0]!r}")
            # The next mutant is likely to fail the same case.
            cases.sort(key=lambda entry: entry != chosen[position])
    print(f"{total - survivors} of {total} deletions make a case fail.")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
