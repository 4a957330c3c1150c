"""For a card, with ``./run gpu``, and for the stub, with ``./run cuda-stub``.

A test may kill its context, so each runs in a fork of this process, which never touches CUDA.
"""

import faulthandler
import multiprocessing
import os
import sys
import traceback

import pytest

SECONDS_FOR_A_TEST = 120
# What a card is likeliest to do otherwise than the stub comes first.
ORDER = (
    *("dead_context", "checks", "steps", "graphs", "blame", "operands"),
    *("findings", "memory", "fallback", "counts"),
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ORDER.index(item.path.stem.removeprefix("test_")))


def _run_in_child(item, outcome):
    faulthandler.dump_traceback_later(SECONDS_FOR_A_TEST, exit=True, file=sys.__stderr__)
    try:
        item.obj(**{name: item.funcargs[name] for name in item._fixtureinfo.argnames})
        outcome.send("")
    except BaseException:
        outcome.send(traceback.format_exc()[-8000:])
    sys.stdout.flush()
    os._exit(0)


def pytest_pyfunc_call(pyfuncitem):
    ours, theirs = multiprocessing.Pipe()
    child = os.fork()
    if child == 0:
        _run_in_child(pyfuncitem, theirs)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if failure := ours.recv() if ours.poll() else f"the test's process ended with {status}":
        pytest.fail(failure, pytrace=False)
    return True


@pytest.fixture(autouse=True)
def without_fallback(request, capfd):
    yield
    if request.path.stem != "test_fallback":
        assert "GPU path has failed" not in capfd.readouterr().err
