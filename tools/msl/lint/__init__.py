"""Finds whatever a Metal source uses that Apple's compiler is not known to accept.

A construct is known if MLX's kernels use it (mlx_kernels.py) or if evidence.py vouches for it.
"""

from tools.msl.lint.evidence import EVIDENCE
from tools.msl.lint.mlx_kernels import mlx_constructs
from tools.msl.lint.nodes import FORBIDDEN
from tools.msl.lint.survey import Survey


def problems_in(survey):
    """Each problem quotes the code at fault."""
    known = mlx_constructs().union(*EVIDENCE.values()) - FORBIDDEN
    problems = [f"not ASCII: {line.strip()}" for line in survey.lines_beyond_ascii]
    problems += [f"does not compile: {error}" for error in survey.errors]
    for construct in sorted(survey.constructs - known):
        verdict = "forbidden" if construct in FORBIDDEN else "not known to build"
        problems.append(f"{verdict}: {construct}: {survey.example_of(construct)}")
    return problems


def lint(source):
    return problems_in(Survey(source))
