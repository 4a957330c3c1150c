import shutil
import tempfile
import time
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def leftovers(monkeypatch):
    """Gives each test its own folder of records, whose path is short enough for sockets."""
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setenv("TMPDIR", str(folder))

    def names():
        # A fork server ends a moment after its parent, and removes its record only then.
        deadline = time.monotonic() + 10
        while any(folder.glob("torchblame-*")) and time.monotonic() < deadline:
            time.sleep(0.1)
        return sorted(each.name for each in folder.glob("torchblame-*"))

    yield names
    shutil.rmtree(folder, ignore_errors=True)
