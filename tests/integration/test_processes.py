"""Ranks and child processes, on loopback."""

import json

import pytest

from support import IS_TORCH_2_11, ROOT, mark_at, python, run_watched, write_script

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
DISTRIBUTED = ROOT / "examples/distributed.py"


def torchrun(ranks):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        "-m",
        "torch.distributed.run",
        *rendezvous,
        "--monitor-interval=3",
        f"--nproc-per-node={ranks}",
    ]


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize(("ranks", "flags"), [(4, []), (2, ["--fsdp"])], ids=["ddp", "fsdp2"])
def test_only_the_rank_at_fault_blames_a_line(tmp_path, ranks, flags):
    (tmp_path / "report.rank7.json").write_text("stale")
    command = [*torchrun(ranks), "-m", "torchblame", "--report", "report.json", DISTRIBUTED, *flags]
    done = python(*command, cwd=tmp_path, env=LOOPBACK)
    report, other = stored(tmp_path, "report"), stored(tmp_path, "report.rank0")
    assert (mark_at(report["blame"]), report["blame"]["rank"], report["blame"]["module"]) == (
        "blame",
        1,
        "",
    )
    assert (
        report == stored(tmp_path, "report.rank1") and not (tmp_path / "report.rank7.json").exists()
    )
    assert other["blame"]["line"] is None and "arrived through a collective" in other["message"]
    assert done.stderr.count("# <- blame") == 1


def test_torchrun_under_the_command_line_shows_a_common_fault_once(tmp_path):
    script = write_script(tmp_path, """
        import torch
        torch.distributed.init_process_group("gloo")
        root = torch.zeros(1, requires_grad=True).sqrt()  # <- blame
        root.backward()
    """)  # fmt: skip
    done, report = run_watched(script, launcher=torchrun(2), env=LOOPBACK)
    assert mark_at(report["blame"]) == "blame" and done.stderr.count("# <- blame") == 1


def test_a_healthy_step_adds_no_collective(tmp_path):
    script = write_script(tmp_path, """
        import os, torch, torch.distributed as dist, torchblame
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        def collectives():
            before = dist.group.WORLD._get_sequence_number_for_group()
            model(torch.ones(2)).sum().backward()
            return dist.group.WORLD._get_sequence_number_for_group() - before
        plain = [collectives() for _ in range(3)][-1]
        with torchblame.detect_anomaly():
            assert collectives() == plain == 1
        dist.barrier()
        # gloo's thread takes the GIL after a backward pass, and aborts if Python is ending.
        os._exit(0)
    """)  # fmt: skip
    done = python(*torchrun(2), script, env=LOOPBACK)
    assert done.returncode == 0, done.stderr


STARTS = {
    "fork": "sys.exit(run_in_process('fork'))",
    "spawn": "assert run_in_process('spawn') == 0",
    "torch spawn": "import torch; torch.multiprocessing.spawn(train)",
    "subprocess": "train() if sys.argv[1:] else subprocess.check_call([*command, 'child'])",
}


@pytest.mark.parametrize("start", STARTS)
def test_a_childs_report_reaches_the_file(tmp_path, start):
    script = write_script(tmp_path, f"""
        import multiprocessing as mp, subprocess, sys
        def train(*_):
            import torch
            root = torch.zeros(1, requires_grad=True).sqrt()  # <- blame
            root.backward()
        def run_in_process(method):
            process = mp.get_context(method).Process(target=train)
            process.start()
            process.join()
            return process.exitcode
        command = [sys.executable, __file__]
        if __name__ == "__main__":
            {STARTS[start]}
    """)  # fmt: skip
    done, report = run_watched(script)
    assert done.returncode == 1 and mark_at(report["blame"]) == "blame", done.stderr
    assert done.stderr.count("# <- blame") == 1


def test_a_child_without_torch_loads_nothing_heavy(tmp_path):
    modules = {"torch", "json", "torchblame._C", "torchblame._launch.child"}
    child = f"import sys; print(sorted({modules} & sys.modules.keys()))"
    script = write_script(
        tmp_path, f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    )
    assert run_watched(script)[0].stdout == "['torchblame._launch.child']\n"


def test_fsdp_on_one_rank_has_an_alarm_without_any_optimizer(tmp_path):
    script = write_script(tmp_path, """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.Sequential(torch.nn.Linear(3, 2, bias=False))
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
        root = model(torch.zeros(2, 3)).square().sum().sqrt()  # <- blame
        root.backward()
    """)  # fmt: skip
    done, report = run_watched(script, env=LOOPBACK)
    assert mark_at(report["blame"]) == "blame", done.stderr
    assert report["message"].startswith("the gradient of 0.weight is NaN")


@pytest.mark.skipif(IS_TORCH_2_11, reason="torch 2.11 cannot run two stages on one gloo rank")
def test_a_pipeline_learns_its_shapes_without_an_alarm(tmp_path):
    script = write_script(tmp_path, """
        import torch, torch.distributed as dist
        from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        torch.use_deterministic_algorithms(True)  # Uninitialised memory then holds NaN.
        parts = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(2)]
        stages = [PipelineStage(part, i, 2, torch.device("cpu")) for i, part in enumerate(parts)]
        schedule = ScheduleLoopedBFS(stages, 2, loss_fn=torch.nn.functional.mse_loss)
        schedule.step(torch.ones(4, 4), target=torch.zeros(4, 4))
    """)  # fmt: skip
    done, report = run_watched(script, "--max-skips", "0", env=LOOPBACK)
    assert (done.returncode, report, "torchblame" in done.stderr) == (0, None, False), done.stderr
