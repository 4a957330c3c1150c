"""What watching does grows with the program's work, and not with what merely exists.

Nothing is timed. The tests count calls of Python functions, and pages that are touched.
"""

import mmap
import resource
import runpy
import sys

import pytest
import torch
from torch import nn

import torchblame
from support import failure_of, mark_at, pass_scanned_steps, write_script
from support.findings import findings_of


def calls_in(work):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
@pytest.mark.parametrize("first", [0.0, -1.0], ids=["-inf", "nan"])
def test_numpy_does_not_read_a_table_each_time(scan, first):
    pages = 4096
    memory = mmap.mmap(-1, pages * mmap.PAGESIZE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    table = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
    table[0] = first
    pass_scanned_steps()
    with torchblame.detect_anomaly(scan=scan, on_finding=id):
        table.log_()
        for _ in range(4):
            table.numpy()
        memory.madvise(mmap.MADV_DONTNEED)  # The values stay, and each page faults when it is read.
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(100):
            table.numpy()
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < pages // 64


def test_a_new_nan_in_a_table_that_numpy_has_often_read_is_found():
    def program():
        table = torch.ones(1 << 20)
        table[0] = torch.zeros(()).log()
        for _ in range(20):
            table.numpy()
        table[7] = (-table[7]).sqrt()  # <- blame
        table.numpy()

    assert [mark_at(each["blame"]) for each in findings_of(program)] == ["blame"]


def test_replacing_each_weight_takes_work_in_proportion():
    def calls_for(count):
        layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))
        optimizer = torch.optim.SGD([{"params": [each]} for each in layers.parameters()])

        def replace():
            for layer in layers:
                layer.weight = nn.Parameter(layer.weight.detach().clone())

        return calls_in(replace), optimizer

    with torchblame.detect_anomaly():
        few, many = calls_for(30)[0], calls_for(300)[0]
    assert many < 12 * few


def experts_with_masks(count, passes):
    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))
    sum(expert(torch.ones(4)).sum() for expert in experts).backward()

    def run():
        for _ in range(passes):
            mask = torch.ones(4, 4).tril().log_()
            (experts[0](torch.ones(4, 4)) + mask).softmax(1).square().sum().backward()

    run()
    return experts, run


def test_a_computed_mask_takes_the_same_work_beside_many_weights():
    with torchblame.detect_anomaly():
        few, many = (calls_in(experts_with_masks(count, 200)[1]) for count in (50, 500))
    assert many < 1.5 * few


def test_a_routine_nan_that_reaches_a_buffer_of_a_large_model_is_still_reported():
    def program():
        experts, _ = experts_with_masks(500, 5)
        experts[0].register_buffer("mean", torch.zeros(2))
        for step in range(8):
            logs = torch.tensor([1.0, -1.0]).log()  # <- blame
            experts[0](torch.ones(4)).sum().backward()
            if step == 6:
                experts[0].mean.add_(logs)

    report = failure_of(program, raises=torchblame.AnomalyError)
    assert mark_at(report["blame"]) == "blame" and "the buffer" in report["message"]


def test_following_a_value_through_the_source_takes_work_in_proportion(tmp_path):
    method = """
    def method_{}(self, a):
        loss = a + self.metric
        self.metric = self.double(loss[a])
        return loss
"""

    def calls_for(methods):
        text = "import torch\nclass Trainer:" + "".join(map(method.format, range(methods)))
        text += "trainer = Trainer()\ntrainer.metric = (-torch.ones(1)).log().item()\n"
        script, found = write_script(tmp_path, text, f"train_{methods}.py"), []
        calls = calls_in(lambda: found.extend(findings_of(runpy.run_path, str(script))))
        assert [each["code"] for each in found] == ["escaped-nan"]
        return calls

    assert calls_for(250) < 12 * calls_for(25)
