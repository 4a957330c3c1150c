"""The line that a report blames when the ranks have gone different ways."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.hangs import hang_of, labels_of, start

# Each has its program, the label of its line, and whether that is certain.
FAULTS = {
    "branch": (
        """
        def train(rank):
            for number in range(8):
                step()
                if rank == 0 and number == 3:  # <- blame
                    dist.barrier()
        """,
        "rank 0 has taken this branch once, and rank 1 never",
        True,
    ),
    "skips long before the stall": (
        """
        def train(rank):
            for number in range(700):
                flag = torch.tensor(rank == 1 and number in (5, 6, 9))
                if flag:  # <- blame
                    continue
                step()
            dist.barrier()
        """,
        "rank 1 has taken this branch 3 times, and rank 0 never",
        True,
    ),
    "a test of a batch that runs no op": (
        """
        def train(rank):
            batches = [None if (rank, number) == (1, 2) else number for number in range(6)]
            loader = DataLoader(batches, batch_size=None)
            for batch in loader:
                if batch is None:  # <- blame
                    continue
                step()
            dist.barrier()
        """,
        "rank 1 has taken this branch once, and rank 0 never",
        True,
    ),
    "a shorter loop": (
        """
        def train(rank):
            for number in range(6 - rank):  # <- blame
                step()
            dist.barrier()
        """,
        "rank 0 has begun 6 rounds of this loop in all, and rank 1 has left it after 5",
        True,
    ),
    "an exception that is swallowed": (
        """
        def train(rank):
            for number in range(6):
                x = torch.randn(4 + ((rank, number) == (1, 2)))
                try:
                    x.exp() + weight  # <- last op
                except RuntimeError:  # <- blame
                    continue
                step()
            dist.barrier()
        """,
        "rank 1 has come here by an exception once, and rank 0 never",
        True,
    ),
    "a return from a helper": (
        """
        def validate(rank):
            score = torch.randn(())
            if rank > 0:  # <- blame
                return
            dist.broadcast(score, 0)

        def train(rank):
            step()
            validate(rank)
            dist.barrier()
        """,
        "rank 1 has taken this branch once, and rank 0 never",
        True,
    ),
    "a call that has paired up by accident": (
        """
        def train(rank):
            for number in range(8):
                if rank == 0 and number == 2:  # <- blame
                    dist.all_reduce(torch.ones(4))
                step()
            dist.barrier()
        """,
        "rank 0 has taken this branch once, and rank 1 never",
        True,
    ),
    "after meetings from different lines": (
        """
        def train(rank):
            if rank != 0:
                dist.barrier()
            if rank == 0:
                dist.barrier()
            for number in range(6):
                if rank == number % 2:
                    dist.broadcast(torch.ones(2), rank)
                else:
                    dist.broadcast(torch.empty(2), number % 2)
                if torch.tensor((rank, number) == (0, 4)):  # <- blame
                    continue
                step()
        """,
        "rank 0 has taken this branch once, and rank 1 never",
        True,
    ),
    "a rank that has ended": (
        """
        def train(rank):
            for number in range(9):
                step()
                if torch.tensor(number > 3 + rank):  # <- blame
                    break
        """,
        "the ranks may have decided this differently",
        False,
    ),
    "a test that leaves no trace": (
        """
        def train(rank):
            for number in range(6):
                if (rank, number) == (1, 2):  # <- blame
                    continue
                step()
            dist.barrier()
        """,
        "this runs no op of torch's, so how each rank has decided was not seen",
        False,
    ),
    "an exit within a branch that is harmless": (
        """
        def train(rank):
            for number in range(9):
                step()
                if rank == 0:
                    torch.ones(2).sum()
                    if torch.tensor(number == 4):  # <- blame
                        return
        """,
        "the ranks may have decided this differently",
        False,
    ),
    "inside ignore": (
        """
        import torchblame

        def train(rank):
            with torchblame.ignore():
                step()
                if rank == 1:  # <- blame
                    dist.barrier()
            step()
        """,
        "rank 1 has taken this branch once, and rank 0 never",
        True,
    ),
    "another size": (
        """
        def train(rank):
            rows = torch.randn(10, 4)[torch.arange(10) < 3 + rank]  # <- blame
            kept = rows.relu()
            dist.all_gather([torch.empty_like(kept) for _ in range(2)], kept)
        """,
        "the size that differs between the ranks comes from here",
        True,
    ),
    "another root": (
        """
        def train(rank):
            dist.broadcast(torch.ones(2), 1 - rank)  # <- blame
        """,
        "the ranks give this call different roots",
        True,
    ),
    "both receive": (
        """
        def train(rank):
            dist.irecv(torch.empty(2), 1 - rank).wait()  # <- blame
        """,
        "each of these ranks waits here, in recv",
        True,
    ),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """They mostly wait, and so run side by side."""

    def run(name):
        folder = folders[name]
        ending = "fork_ranks()"
        with start(folder, FAULTS[name][0], ending, env={"TMPDIR": str(folder)}) as running:
            return running.until_report()

    folders = {name: tmp_path_factory.mktemp("job") for name in FAULTS}
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(FAULTS, pool.map(run, FAULTS), strict=True))


def test_each_fault_gets_its_line(jobs):
    found = {
        name: (job.blamed, job.report["blame"]["label"], hang_of(job)["is_certain"])
        for name, job in jobs.items()
    }
    assert found == {name: ("blame", *rest) for name, (_, *rest) in FAULTS.items()}
    assert all(job.times_shown == 1 for job in jobs.values())

    branch = jobs["branch"]
    assert branch.status is None, "the report comes while the job hangs"
    assert branch.report["message"] == (
        "the ranks disagree about collective 5: rank 0 called barrier, and rank 1 called all_reduce"
    )
    assert (
        labels_of(branch)["step"] == "rank 1 waits here, in all_reduce, with 5 backward calls begun"
    )
    swallowed = labels_of(jobs["an exception that is swallowed"])
    assert swallowed["last op"] == "rank 1 ran its last op before that here"
    assert (
        "float32[3, 4], and rank 1 called all_gather with float32[4, 4]"
        in jobs["another size"].report["message"]
    )


def test_a_call_that_lacks_its_group(tmp_path):
    program = """
        def train(rank):
            learners = dist.new_group([0, 1])
            if rank < 2:  # <- branch
                step(learners)
                dist.all_reduce(torch.ones(2))  # <- blame
            dist.barrier()

        fork_ranks(3)
    """
    with start(tmp_path, program) as running:
        job = running.until_report()
    assert job.blamed == "blame"
    assert not hang_of(job)["is_certain"]
    assert labels_of(job)["branch"].startswith("another candidate")


def test_a_skip_in_a_group_is_followed_through_the_waits(tmp_path):
    program = """
        def train(rank):
            pair = dist.new_group([1, 2])
            for number in range(4):
                if rank > 0:
                    if torch.tensor((rank, number) != (2, 2)):  # <- blame
                        step(pair)
                dist.barrier()

        fork_ranks(3)
    """
    with start(tmp_path, program) as running:
        job = running.until_report()
    assert (job.blamed, hang_of(job)["standstill"]) == ("blame", "deadlock")


def test_no_line_is_read_from_a_file_that_has_changed(tmp_path):
    program = """
        def train(rank):
            step()
            if rank == 0:
                text = open(__file__).read()
                open(__file__, "w").write("\\n" * 3 + text)
                dist.barrier()
            step()

        fork_ranks()
    """
    with start(tmp_path, program) as running:
        job = running.until_report()
    assert (hang_of(job)["standstill"], job.report["blame"]["line"]) == ("mismatch", None)
    assert not any(place["source"] for place in job.report["related"])


def test_calls_are_recorded_where_ops_are_not_watched(tmp_path):
    program = FAULTS["branch"][0], "fork_ranks()"
    with start(tmp_path, *program, flags=["--no-check-nan"], way="environment") as running:
        assert running.until_report().blamed == "blame"
