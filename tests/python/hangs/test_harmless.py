import signal

import pytest

from support.hangs import TORCHRUN, is_undisturbed, start

THREADS = """
def our_threads():
    tasks = os.listdir("/proc/self/task")
    return sum(open(f"/proc/self/task/{each}/comm").read() == "torchblame\\n" for each in tasks)
"""


def test_only_ranks_and_workers_get_a_thread(tmp_path):
    program = """
        class Counts(Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                time.sleep(0.2)
                return our_threads()

        (in_worker,) = DataLoader(Counts(), num_workers=1, multiprocessing_context="fork")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        step()
        print(our_threads(), in_worker.item(), flush=True)
        dist.destroy_process_group()

        def train(rank):
            step()
            time.sleep(0.2)
            during = our_threads()
            dist.barrier()
            dist.destroy_process_group()
            time.sleep(1)
            if rank == 0:
                print(during, our_threads(), signal.getsignal(signal.SIGINT).__name__, flush=True)
            os._exit(0)

        fork_ranks()
    """
    with start(tmp_path, THREADS, program) as running:
        job = running.until_end()
    assert job.stdout == "0 1\n1 0 default_int_handler\n", job.stderr


def test_healthy_jobs_that_stall_in_many_ways(tmp_path, leftovers):
    program = """
        def pause(is_due):
            time.sleep(4.5 * is_due)

        def train(rank):
            other = 1 - rank
            requests = [dist.irecv(torch.empty(size), other, tag=size) for size in (1, 9)]
            pause(True)  # Each has a message open, and the two will come in another order.
            for size in (9, 1):
                dist.send(torch.ones(size), other, tag=size)
            for request in requests:
                request.wait()
            dist.broadcast(torch.ones(2 + rank), 0)  # gloo lets this pass.
            if rank == 0:
                with contextlib.suppress(RuntimeError, ValueError):
                    dist.broadcast(torch.ones(2), group_src=5)
            pause(rank == 0)
            step()
            dist.barrier()
            dist.destroy_process_group()
            pause(rank == 1)
            store = dist.FileStore("second store", 2)
            dist.init_process_group("gloo", store=store, rank=other, world_size=2)
            step()
            dist.barrier()
            time.sleep(rank)  # torch leaves the file of a store that two ranks close at once.

        fork_ranks()
    """
    with start(tmp_path, program) as running:
        assert is_undisturbed(running.until_end())
    assert leftovers() == []
    assert not list(tmp_path.glob("*store")), "the last user of a FileStore removes it"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_a_healthy_job_is_no_hang(tmp_path, number):
    program = """
        def train(rank):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with contextlib.suppress(KeyboardInterrupt):
                for number in range(10_000):
                    step()
                    note_stall()
                    time.sleep(0.5 * rank)

        join_from_environment()
    """
    with start(tmp_path, program, launcher=TORCHRUN) as running:
        running.stall_for(1.2)
        running.send(number)
        job = running.until_end()
    assert "hang" not in dict(job.events), job.stderr
