import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def leftovers(monkeypatch):
    """Gives each test its own folder of records, whose path is short enough for sockets."""
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setenv("TMPDIR", str(folder))
    yield lambda: sorted(each.name for each in folder.glob("torchblame-*"))
    shutil.rmtree(folder, ignore_errors=True)
