"""`step` and `ignore` follow the task or greenlet that opened them."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchblame
from support import report_of


@pytest.fixture(autouse=True)
def watching():
    with torchblame.detect_anomaly():
        yield


def alarm():
    """The step and the batch of an alarm in backward, or None if there is no alarm."""
    try:
        torch.zeros(1, requires_grad=True).sqrt().backward()
    except torchblame.AnomalyError as error:
        report = report_of(error)
        return report["blame"]["step"], report["evidence"]["batch"]
    return None


OTHERS = [lambda: torchblame.step(index=9, batch="other"), torchblame.ignore]


@pytest.mark.parametrize("other", OTHERS)
def test_a_task_has_its_own_step_and_is_not_silenced_by_another(other):
    async def own():
        with torchblame.step(index=1, batch="own"):
            await asyncio.sleep(0)
            return alarm()

    async def beside():
        with other():
            await asyncio.sleep(0.01)

    async def both():
        return (await asyncio.gather(own(), beside()))[0]

    assert asyncio.run(both()) == (1, "'own'")


@pytest.mark.parametrize("other", OTHERS)
def test_a_greenlet_has_its_own_step_and_is_not_silenced_by_another(other):
    from greenlet import getcurrent, greenlet

    def beside(main):
        with other():
            main.switch()
            return alarm()

    with torchblame.step(index=1, batch="own"):
        second = greenlet(beside)
        second.switch(getcurrent())
        assert alarm() == (1, "'own'")
        assert second.switch() in ((9, "'other'"), None)


def test_a_task_inherits_a_block_for_as_long_as_that_is_open():
    async def child(delay):
        await asyncio.sleep(delay)
        return alarm()

    async def parent():
        with torchblame.ignore():
            late = asyncio.create_task(child(0.05))
            early = await asyncio.create_task(child(0))
        return early, await late

    with torchblame.step(index=4):
        assert asyncio.run(parent()) == (None, (4, None))


def test_the_step_is_found_among_many_context_variables():
    def program():
        with torchblame.step(index=5):
            for number in range(300):
                contextvars.ContextVar(f"other{number}").set([number])
            return contextvars.copy_context().run(alarm)

    assert contextvars.Context().run(program) == (5, None)


@pytest.mark.parametrize("block", OTHERS)
def test_a_block_that_ends_on_another_thread_leaves_both_as_they_were(block):
    def batches():
        with block():
            yield

    stream = batches()
    next(stream)
    assert alarm() != (None, None)
    with ThreadPoolExecutor(1) as other:
        other.submit(list, stream).result()
        assert alarm() == other.submit(alarm).result() == (None, None)
        assert other.submit(torchblame.ignore()(alarm)).result() is None
