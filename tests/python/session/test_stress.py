"""No crash, hang or leak, whatever else the process does. Each case has a process of its own."""

import sys
import textwrap

import pytest

from support import python

PRELUDE = """
import gc, os, signal, sys, threading, time, torch, torchblame
def train(steps=1, model=None):
    model = model or torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softplus())
    optimizer = torch.optim.SGD(model.parameters(), foreach=True)
    for _ in range(steps):
        (model(torch.ones(4)) + torch.tensor([1.0, 0, 1, 1]).log()).softmax(0)[0].backward()
        optimizer.step()
def still_watches():
    try:
        torch.zeros(1, requires_grad=True).sqrt().sum().backward()
    except torchblame.AnomalyError as error:
        return "sqrt at zero" in str(error)
train()
"""

NOTHING_LEFT = """
gc.collect()
assert torchblame._C.live_nodes() == 0 and not torchblame._C.is_tracing_nodes()
assert not torch.is_anomaly_enabled() and not still_watches()
"""

STRESSES = {
    "scopes come and go while threads train": """
        sys.setswitchinterval(1e-5)
        threads = [threading.Thread(target=train, args=(400,)) for _ in range(3)]
        for thread in threads: thread.start()
        while any(thread.is_alive() for thread in threads):
            with torchblame.detect_anomaly(): time.sleep(0.001)
    """,
    "fork while a thread is watched": """
        import warnings; warnings.simplefilter("ignore")
        torchblame.set_detect_anomaly(True)
        def work():
            while True: torch.zeros(4, requires_grad=True).log() * 2
        threading.Thread(target=work, daemon=True).start()
        for _ in range(25):
            if os.fork() == 0:
                signal.alarm(30)
                os._exit(0 if still_watches() else 1)
            assert os.wait()[1] == 0
        os._exit(0)
    """,
    "short-lived threads": """
        with torchblame.detect_anomaly():
            for _ in range(200):
                thread = threading.Thread(target=train)
                thread.start(), thread.join()
            assert still_watches()
    """,
    "a handler that trains, opens a scope and raises": """
        def handler(report):
            with torchblame.detect_anomaly():
                train()
                assert not still_watches()
            raise LookupError(report)
        with torchblame.detect_anomaly(on_anomaly=handler):
            for _ in range(5):
                try:
                    still_watches()
                    assert False
                except LookupError as error:
                    assert "sqrt at zero" in str(error.args[0])
    """,
    "Ctrl-C at any moment of a step": """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None
        with torchblame.detect_anomaly():
            for attempt in range(300):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + 7 * attempt))
                    train(3)
                    time.sleep(0.5)  # A finaliser may have swallowed the interrupt.
                except KeyboardInterrupt:
                    torch.set_grad_enabled(True)
            assert still_watches()
    """,
    "what a signal handler raises in our own Python is passed on, once": """
        from torchblame._runtime import answers
        state, fired = answers.state, []
        answers.state = lambda: (signal.raise_signal(signal.SIGUSR1), state())[1]
        for kind in (SystemExit, TimeoutError, KeyboardInterrupt):
            def stop(*_):
                fired.append(kind)
                raise kind(7)
            signal.signal(signal.SIGUSR1, stop)
            with torchblame.detect_anomaly():
                try:
                    mask = torch.zeros(1).log()
                    torchblame.flush()
                    time.sleep(0), train()
                    assert False
                except kind as error:
                    assert error.args == (7,)
        assert len(fired) == 3
    """,
    "Ctrl-C at each line of ours leaves nothing open or patched": """
        ours = os.path.dirname(torchblame.__file__)
        def patched():
            return (torch.autograd.Variable._execution_engine, torch.set_anomaly_enabled,
                    dict(vars(torch.amp.GradScaler)), [*sys.meta_path])
        def is_interrupted(events):
            def trace(frame, event, _):
                nonlocal events
                if frame.f_code.co_filename.startswith(ours) and (events := events - 1) == 0:
                    raise KeyboardInterrupt
                return trace
            try:
                sys.settrace(trace)
                with scope, step, ignore:
                    pass
            except KeyboardInterrupt:
                return True
            finally:
                sys.settrace(None)
        scope = torchblame.detect_anomaly()
        step, ignore = torchblame.step(index=3), torchblame.ignore()
        before, events = patched(), 1
        while is_interrupted(events):
            assert patched() == before and not torchblame._C.is_tracing_nodes(), events
            with scope:
                assert still_watches() and not torchblame._C.open_steps(), events
            events += 1
        assert events > 30
    """,
    "a timer interrupts scopes at any moment": """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None
        original, scope = torch.is_anomaly_enabled, torchblame.detect_anomaly()
        # CPython 3.14 can itself lose a `with` block just after its `__enter__` has returned.
        for attempt in range(300 if sys.version_info < (3, 14) else 0):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + attempt * 3e-6)
                for _ in range(20000):
                    with scope:
                        pass
            except KeyboardInterrupt:
                pass
            assert torch.is_anomaly_enabled is original and not torchblame._C.is_tracing_nodes()
    """,
    **{
        f"threads make nodes for shared leaves, on the {walk} walk": f"""
        import faulthandler
        class Constant(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 1)
        groups = [[torch.ones(1, requires_grad=True) for _ in range(200)] for _ in range(60)]
        with torch.no_grad():  # Without a second owner, torch itself takes the GIL in its mutex.
            views = [each.view(1) for group in groups for each in group]
        weights, kept = [], []
        def join_each():
            global weights
            for weights in groups:
                kept.append(eval("torch.cat(weights)"))  # Each call has code that is new.
        def hold_the_gil():
            while len(kept) < len(groups):
                for weight in weights:
                    Constant.apply(weight)
        with torchblame.detect_anomaly():
            torchblame._C.force_public_walk({walk == "public"})
            faulthandler.dump_traceback_later(100, exit=True)
            threads = [threading.Thread(target=work) for work in (hold_the_gil, join_each)]
            for thread in threads: thread.start()
            for thread in threads: thread.join()
        assert all(torchblame.trace_of(each)[-1].filename == "<string>" for each in kept)
        del groups, views, weights, kept
        """
        for walk in ("private", "public")
    },
    "a graph far deeper than the stack": """
        def descend():
            x = torch.zeros(1, requires_grad=True).sqrt()
            for _ in range(100_000):
                x = x + 1
            x.backward()
        try:
            torchblame.detect_anomaly()(descend)()
            assert False
        except torchblame.AnomalyError as error:
            assert "sqrt at zero" in str(error)
    """,
    "Ctrl-C in backward": """
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        with torchblame.detect_anomaly():
            loss = torch.ones(1, requires_grad=True) * 2
            loss.register_hook(lambda grad: signal.raise_signal(signal.SIGINT))
            try:
                loss.backward()
                assert False
            except KeyboardInterrupt as error:
                assert not vars(error)
            del loss
            assert still_watches()
    """,
    "recursion near the limit": """
        def descend():
            try:
                still_watches()
                descend()
            except RecursionError:
                pass
        sys.setrecursionlimit(120)
        with torchblame.detect_anomaly():
            descend()
            assert still_watches()
    """,
    "beside the profiler, pdb and coverage": """
        import coverage, io, pdb
        with torchblame.detect_anomaly():
            with torch.autograd.profiler.profile(with_stack=True, record_shapes=True):
                assert still_watches()
            commands = io.StringIO("next\\n" * 3 + "continue\\n")
            debugger = pdb.Pdb(stdin=commands, stdout=io.StringIO(), nosigint=True)
            assert debugger.runcall(still_watches)
            del debugger
            with coverage.Coverage(data_file=None).collect():
                assert still_watches()
    """,
}


def assert_survives(source):
    done = python("-c", PRELUDE + source)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


@pytest.mark.parametrize("name", STRESSES)
def test_stress(name, own_errors):
    assert_survives(textwrap.dedent(STRESSES[name]) + NOTHING_LEFT)
    if name == "recursion near the limit":  # It leaves our own Python no room on purpose.
        assert [line for line in own_errors() if "RecursionError" not in line] == []


def test_exit_with_a_daemon_thread_inside_an_op():
    assert_survives("""
torchblame.set_detect_anomaly(True)
entered = threading.Event()
@torch.library.custom_op("stress::wait", mutates_args=())
def wait(x: torch.Tensor) -> torch.Tensor:
    entered.set()
    time.sleep(600)
threading.Thread(target=wait, args=(torch.ones(1),), daemon=True).start()
entered.wait()
""")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="torch itself aborts on an older CPython")
def test_exit_with_daemon_threads_that_train():
    assert_survives("""
torchblame.set_detect_anomaly(True)
for _ in range(3):
    threading.Thread(target=train, args=(10**9,), daemon=True).start()
time.sleep(0.5)
""")
