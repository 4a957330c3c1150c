"""For a card, with ``./run gpu``, and for the stub, with ``./run cuda-stub``.

A test may kill its context, so each runs in a fork of this process, which never touches CUDA.
"""

import faulthandler
import multiprocessing
import os
import sys
import traceback

import pytest

SECONDS_FOR_A_TEST = 240
# What a card is likeliest to do otherwise than the stub comes first.
ORDER = (
    "ranks",
    "dead_context",
    "checks",
    "real_work",
    "steps",
    "streams",
    "graphs",
    "blame",
    "compiled",
    "operands",
    "findings",
    "memory",
    "fallback",
    "counts",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ORDER.index(item.path.stem.removeprefix("test_")))
    # `tools/gpu_suite.py` runs several processes, each of which takes every so many tests.
    if share := os.environ.get("TORCHBLAME_TEST_SHARE"):
        own, count = map(int, share.split("/"))
        items[:] = items[own::count]


def pytest_runtest_logreport(report):
    path = os.environ.get("TORCHBLAME_TEST_OUTCOMES")
    if path and (report.when == "call" or not report.passed):
        with open(path, "a") as outcomes:
            print(report.outcome, report.nodeid, file=outcomes)


def _run_in_child(item, outcome):
    faulthandler.dump_traceback_later(SECONDS_FOR_A_TEST, exit=True, file=sys.__stderr__)
    try:
        item.obj(**{name: item.funcargs[name] for name in item._fixtureinfo.argnames})
        if stub := getattr(sys.modules.get("support.gpu"), "stub", None):
            assert stub.library.stub_get(b"races") == 0, "a scan has overtaken another stream"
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
