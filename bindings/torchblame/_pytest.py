"""``pytest --torchblame``. pytest loads this in every run, so it imports nothing until asked."""

from collections.abc import Generator

import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.addoption(
        "--torchblame",
        action="store_true",
        help="watch each test with torchblame, and add its report to a failure",
    )


def pytest_configure(config: "pytest.Config") -> None:
    if not config.getoption("--torchblame"):
        return

    class Watcher:
        @pytest.hookimpl(wrapper=True, trylast=True)
        def pytest_runtest_call(self) -> Generator[None, object, object]:
            from torchblame import detect_anomaly
            from torchblame._extension import C

            __tracebackhide__ = True
            C.start_afresh()
            with detect_anomaly():
                return (yield)

    config.pluginmanager.register(Watcher())
