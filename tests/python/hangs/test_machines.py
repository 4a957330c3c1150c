"""Ranks that cannot read each other's records."""

import contextlib
import os
import socket
import subprocess
import tempfile

import pytest

from support.hangs import hang_of, is_undisturbed, start

MISMATCH = """
def train(rank):
    for number in range(6):
        if torch.tensor((rank, number) == (0, 2)):  # <- blame
            continue
        step()
    if os.environ.get("MEETS", "yes") == "yes":
        dist.barrier()
"""
STUCK = """
def train(rank):
    step()
    if rank == 1:
        hold_gil()
    step()
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True).returncode == 0


class Hosts:
    """Two network namespaces with a cable between them, or else two folders on this machine."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.names = [f"tb{os.getpid()}{side}" for side in "ab"]
        self.are_apart = False
        with contextlib.suppress(FileNotFoundError):
            self.are_apart = self._connect()

    def _connect(self):
        for name in self.names:
            if not ip("netns", "add", name):
                return False
            self._stack.callback(ip, "netns", "delete", name)
        near, far = self.names
        cable = ["link", "add", "wire", "netns", near, "type", "veth", "peer", "wire", "netns", far]
        return ip(*cable) and all(
            ip("-n", name, "addr", "add", f"10.77.0.{rank + 1}/24", "dev", "wire")
            and all(ip("-n", name, "link", "set", each, "up") for each in ("wire", "lo"))
            for rank, name in enumerate(self.names)
        )

    def cut_cable(self):
        assert ip("-n", self.names[1], "link", "set", "wire", "down")

    def start(self, *program, env=None, timeout=60, flags=()):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        address, device = ("10.77.0.1", "wire") if self.are_apart else ("127.0.0.1", "lo")
        shared = {"MASTER_ADDR": address, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": device}
        jobs = []
        for rank, name in enumerate(self.names):
            folder = self.folder / f"host{rank}"
            folder.mkdir()
            private = self._stack.enter_context(tempfile.TemporaryDirectory())
            own = {"RANK": str(rank), "WORLD_SIZE": "2", "TMPDIR": private, **shared, **(env or {})}
            prefix = ["ip", "netns", "exec", name] if self.are_apart else []
            running = start(folder, *program, env=own, timeout=timeout, prefix=prefix, flags=flags)
            jobs.append(self._stack.enter_context(running))
        return jobs


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Hosts(tmp_path, stack)


def test_each_machine_reports_a_mismatch_from_its_own_source(hosts):
    for running in hosts.start(MISMATCH, "join_from_environment()"):
        job = running.until_report()
        assert (job.blamed, hang_of(job)["is_certain"], hang_of(job)["end"]) == (
            "blame",
            True,
            "not_yet",
        )
        places = [job.report["blame"], *job.report["related"]]
        assert {each["file"] for each in places} == {str(running.folder / "train.py")}


def test_a_rank_that_ends_leaves_its_account(hosts):
    program = MISMATCH.replace("(0, 2)", "(1, 2)")
    first, _ = hosts.start(program, "join_from_environment()", env={"MEETS": "no"})
    job = first.until_report()
    assert (job.blamed, hang_of(job)["standstill"]) == ("blame", "departure")


def test_a_rank_that_holds_the_gil_is_described(hosts):
    first, _ = hosts.start(STUCK, "join_from_environment()", timeout=12)
    job = first.until_report()
    assert (job.blamed, job.report["blame"]["rank"]) == ("gil", 1)


def test_a_store_that_is_written_in_python_gives_way_to_the_folder(hosts):
    program = """
        class Own(dist.Store):
            def __init__(self):
                super().__init__()
                self.inner = dist.FileStore("../store", 2)

            def set(self, key, value):
                self.inner.set(key, value)

            def get(self, key):
                return self.inner.get(key)

            def wait(self, keys, *timeout):
                self.inner.wait(keys)

        rank, store = int(os.environ["RANK"]), Own()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        train(rank)
    """
    first, _ = hosts.start(MISMATCH, program, flags=["--report", "../report.json"])
    first.until(lambda job: "torchblame:" in job.stderr)
    assert "rank 0 has taken this branch once, and rank 1 never" in first.job.stderr


def test_a_healthy_job_whose_store_ends_first(hosts):
    program = """
        def train(rank):
            time.sleep(5 * rank)
            step()
            dist.barrier()
            time.sleep(7 * rank)

        join_from_environment()
    """
    for running in hosts.start(program, env={"TORCH_CPP_LOG_LEVEL": "WARNING"}):
        job = running.until_end()
        # torch warns of each connection whose address has no name.
        job.stderr = "".join(each for each in job.stderr.splitlines(True) if "hostname" not in each)
        assert is_undisturbed(job)


def test_a_network_that_fails_is_blamed_on_no_line(hosts):
    if not hosts.are_apart:
        pytest.skip("this needs the right to make network namespaces")
    program = """
        store, rank = dist.FileStore("../store", 2), int(os.environ["RANK"])
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=TIMEOUT)
        step()
        note_stall()
        while not os.path.exists("../cut"):
            time.sleep(0.1)
        step()
    """
    first, second = hosts.start(program, timeout=12)
    first.stall_for(0)
    second.stall_for(0)
    hosts.cut_cable()
    (hosts.folder / "cut").touch()
    job = first.until_report()
    assert (hang_of(job)["standstill"], job.report["blame"]["line"]) == ("agreement", None)
    assert "points to the network or to a device" in job.stderr
