"""The examples in the docstrings and the manual run, and the API page is up to date."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tools import make_api_page, make_stub

pytestmark = pytest.mark.checkout

ROOT = Path(__file__).parents[2]
NAMES = {"mx": mx, "mi": mi, "np": np}


def test_docstring_examples():
    modules = [module.name for module in pkgutil.walk_packages(mi.__path__, "mlx_indexing.")]
    modules = [name for name in modules if not name.startswith("mlx_indexing.bench")]
    results = [doctest.testmod(importlib.import_module(name), extraglobs=NAMES) for name in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) >= len(mi.__all__)


@pytest.mark.parametrize("page", ["README.md", "docs/guarantees.md", "docs/sampling.md"])
def test_manual_examples(page):
    text = (ROOT / page).read_text().replace("```", "")
    examples = doctest.DocTestParser().get_doctest(text, dict(NAMES), page, page, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("name", make_api_page.public_names())
def test_a_docstring_gives_the_arguments_and_the_result(name):
    function = make_api_page.public_names()[name]
    text, signature = inspect.getdoc(function), inspect.signature(function)
    arguments = text.partition("Returns:")[0].partition(">>>")[0]
    described = re.findall(r"(?m)^    (\w[\w, ]*):", arguments)
    described = {name for names in described for name in names.split(", ")}
    assert described == signature.parameters.keys() - {"stream"}
    if described and inspect.isfunction(function):
        assert ("Returns:" in text) == (signature.return_annotation is not None)


def test_the_api_page_is_current_and_whole():
    page = make_api_page.PAGE.read_text()
    assert page == make_api_page.page(), "run python -m tools.make_api_page"
    assert [name for name in mi.__all__ if f"\n### {name}" not in page] == []


def test_the_extensions_stub_is_current():
    assert make_stub.STUB.read_text() == make_stub.stub(), "run python -m tools.make_stub"


@pytest.mark.parametrize(("name", "ours"), [("gather", "take"), ("scatter", "index_put")])
def test_another_librarys_name_points_to_ours(name, ours):
    with pytest.raises(AttributeError, match=ours):
        getattr(mi, name)
