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


@pytest.fixture(autouse=True)
def own_errors(tmp_path_factory, monkeypatch):
    """Fails a test in which any of its processes has swallowed an error of torchblame's.

    A test that provokes such errors calls this, which returns their lines and takes them away.
    """
    path = tmp_path_factory.getbasetemp() / "own-errors.txt"
    monkeypatch.setenv("TORCHBLAME_OWN_ERRORS", str(path))

    def take():
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return lines

    yield take
    assert take() == [], "torchblame has swallowed errors of its own"
