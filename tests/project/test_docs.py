"""The examples in the docstrings and the manual run, and the API page is up to date."""

import doctest
import importlib
import pkgutil
import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi

pytestmark = pytest.mark.checkout

ROOT = Path(__file__).parents[2]
NAMES = {"mx": mx, "mi": mi, "np": np}


def test_docstring_examples():
    modules = [f"mlx_indexing.{module.name}" for module in pkgutil.iter_modules(mi.__path__)]
    results = [doctest.testmod(importlib.import_module(name), extraglobs=NAMES) for name in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) >= len(mi.__all__)


@pytest.mark.parametrize("page", ["README.md", "docs/guarantees.md", "docs/sampling.md"])
def test_manual_examples(page):
    text = (ROOT / page).read_text().replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, dict(NAMES), page, page, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted and not result.failed


def test_the_api_page_is_current_and_whole():
    script = runpy.run_path(str(ROOT / "tools" / "make_api_page.py"))
    page = script["PAGE"].read_text()
    assert page == script["page"](), "run tools/make_api_page.py"
    assert [name for name in mi.__all__ if f"\n### {name}" not in page] == []
