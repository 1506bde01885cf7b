import sys

import pytest

pytest.register_assert_rewrite("tests.support", "tests.table")


def pytest_generate_tests(metafunc):
    for fixture, left_out in (("backend", ()), ("cpu", ("emulator", "gpu"))):
        if fixture in metafunc.fixturenames:
            # Imported late so that the toolchain tests run without a built extension.
            from tests.support.backends import BACKENDS

            chosen = [each for each in BACKENDS if each.values[0] not in left_out]
            metafunc.parametrize(fixture, chosen, indirect=True)


def _on_backend(request):
    from tests.support.backends import use

    with use(request.param):
        yield request.param


@pytest.fixture
def backend(request):
    """Runs the test once on each set of kernels that this machine can execute."""
    yield from _on_backend(request)


@pytest.fixture
def cpu(request):
    """Like `backend`, for sizes that mean nothing to the Metal kernels."""
    yield from _on_backend(request)


@pytest.fixture(autouse=True)
def no_fault_left_behind():
    """Charges an unreported fault to the test that made it, not to the next one."""
    yield
    if package := sys.modules.get("mlx_indexing"):
        package.check()
