"""The recipes for collecting reports do what their page says, on a run that has faults."""

import re
import shlex
import shutil

from support import ROOT, python, write_script
from torchblame._launch.project import find_project

PAGE = (ROOT / "docs/collecting.md").read_text()


def recipe(heading, page=PAGE):
    return re.search(rf"(?s)## {heading}\n.*?```\w+\n(.*?)```", page)[1]


def test_tensorboard_gets_an_alarm_at_its_step(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    set_up = """
import torch, torchblame
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = [torch.ones(3, 4), torch.ones(3, 4), torch.full((3, 4), 1e30)]
"""
    done = python(write_script(tmp_path, set_up + recipe("TensorBoard")), cwd=tmp_path)
    events = EventAccumulator(str(tmp_path / "runs/torchblame")).Reload()
    first, *_ = events.Tensors("torchblame/non_finite/text_summary")
    assert (done.returncode, first.step) == (0, 2), done.stderr
    assert first.tensor_proto.string_val[0].startswith(b"    the loss is +inf")


def test_the_collector_prints_each_whole_entry(tmp_path):
    example = ROOT / "examples/overflow.py"
    python("-m", "torchblame", "--report", "report.json", example, cwd=tmp_path)
    with (tmp_path / "report.jsonl").open("a") as log:
        log.write('{"time": "20')
    done = python("-c", "import torchblame\n" + recipe("A log collector"), cwd=tmp_path)
    assert done.stdout.endswith(f" alarm {example}:13 the loss is NaN, from an overflow in exp\n")
    assert (done.stdout.count("\n"), done.stderr) == (1, "")


def test_pdb_stops_at_the_failure_with_its_tensors_alive(tmp_path):
    shutil.copy(ROOT / "examples/overflow.py", tmp_path / "train.py")
    command = shlex.split(recipe("Stopping in pdb"))[1:]
    done = python(*command, cwd=tmp_path, input="up\nup\np loss\nquit\nquit\n")
    assert "tensor(nan" in done.stdout and "-> optimizer.step()" in done.stdout, done.stdout
    assert done.stderr.count("from an overflow in exp") == 1


def test_the_settings_of_the_manual_are_all_understood(tmp_path, capsys):
    page = (ROOT / "docs/watching.md").read_text()
    (tmp_path / "pyproject.toml").write_text(recipe("Settings for a project", page))
    project, flags = find_project("", tmp_path)
    assert project.silences("broadcast", str(tmp_path / "experiments/old/a/train.py"))
    assert flags["on_anomaly"] == "warn" and capsys.readouterr().err == ""
