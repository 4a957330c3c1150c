import signal

import pytest

from support.hangs import hang_of, is_undisturbed, labels_of, start

STUCK = """
class Clips(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 13:
            note_stall()
            STUCK  # <- blame
        return torch.ones(4)

def main(**options):
    for batch in DataLoader(Clips(), batch_size=4, num_workers=2, **options):  # <- loop
        (batch * weight).sum().backward()
"""
# From CPython 3.14 on, workers come from a fork server, and import the script again.
MAIN = "if __name__ == '__main__': main()"


def is_of_worker(job, end):
    assert (hang_of(job)["end"], job.blamed, job.times_shown) == (end, "blame", 1)
    assert job.report["samples"] == ["13"]
    return True


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_timeout_of_a_loader(tmp_path, method):
    program = STUCK.replace("STUCK", "ctypes.PyDLL(None).sleep(600)")
    seconds = 6 if method == "fork" else 20
    call = f"if __name__ == '__main__': main(timeout={seconds}, multiprocessing_context='{method}')"
    with start(tmp_path, program, call) as running:
        job = running.until_report()
    assert is_of_worker(job, "timeout")
    assert "with dataset index 13; it may only be slow" in job.stderr.splitlines()[0]
    assert labels_of(job) == {"loop": "the program waits here for the batch"}


@pytest.mark.parametrize(
    ("number", "end"), [(signal.SIGINT, "interrupt"), (signal.SIGTERM, "sigterm")]
)
def test_a_signal_to_a_process_that_waits(tmp_path, number, end):
    with start(tmp_path, STUCK.replace("STUCK", "threading.Event().wait()"), MAIN) as running:
        running.stall_for(7)
        running.send(number)
        job = running.until_end()
    assert job.status == -number
    assert is_of_worker(job, end)


def test_a_slow_sample_is_no_hang(tmp_path, leftovers):
    with start(tmp_path, STUCK.replace("STUCK", "time.sleep(6)"), MAIN) as running:
        assert is_undisturbed(running.until_end())
        assert leftovers() == []


def test_a_worker_that_goes_from_sample_to_sample_is_not_stuck(tmp_path, leftovers):
    program = """
        class Slow(Dataset):
            def __len__(self):
                return 999

            def __getitem__(self, index):
                note_stall()
                return time.sleep(0.2) or index

        def main():
            next(iter(DataLoader(Slow(), batch_size=500, num_workers=1)))
    """
    with start(tmp_path, program, MAIN) as running:
        running.stall_for(7)
        running.send(signal.SIGINT)
        job = running.until_end()
        assert (job.status, job.report, leftovers()) == (-signal.SIGINT, None, [])
