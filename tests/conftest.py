import sys

import pytest

pytest.register_assert_rewrite("tests.support", "tests.table")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        # Imported late so that the toolchain tests run without a built extension.
        from tests.support.backends import BACKENDS

        metafunc.parametrize("backend", BACKENDS, indirect=True)


@pytest.fixture
def backend(request):
    """Runs the test once on each set of kernels that this machine can execute."""
    from tests.support.backends import use

    with use(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def no_fault_left_behind():
    """Charges an unreported fault to the test that made it, not to the next one."""
    yield
    if package := sys.modules.get("mlx_indexing"):
        package.check()
