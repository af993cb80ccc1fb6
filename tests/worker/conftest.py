import pytest

from tests.worker.engines import save_random_model, tiny_config


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), tiny_config("llama"))
