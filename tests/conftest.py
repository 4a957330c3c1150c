import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TORCHBLAME_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_run():
    from torchblame._extension import C

    C.start_afresh()
