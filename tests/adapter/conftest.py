import pytest

import mlx_indexing as mi


@pytest.fixture
def patched():
    with mi.patch(mlx_lm=True):
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.adapter.toys import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("model"))
