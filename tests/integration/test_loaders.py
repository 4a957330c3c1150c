import collections
import os
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchblame
from support import ROOT, failure_of, mark_at, python, run_watched, write_script

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


class Rows:
    def __init__(self, spoil):
        self.spoil = spoil

    def __len__(self):
        return 12

    def __getitem__(self, index):
        row = torch.rand(3)
        return {"x": self.spoil(row) if index == 7 else row, "id": index}


def computed(row):
    return (-row).sqrt()  # <- blame


def loaded(row):
    return torch.from_numpy(row.numpy() * np.nan)


def missing(row):
    raise FileNotFoundError(2, "gone")  # <- blame


def load(spoil, workers):
    context = "fork" if workers else None
    return DataLoader(
        Rows(spoil), 4, shuffle=True, num_workers=workers, multiprocessing_context=context
    )


def train(spoil, workers):
    weight = torch.ones(3, requires_grad=True)
    for batch in load(spoil, workers):  # <- collate
        (batch["x"] @ weight).sum().backward()  # <- use


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("spoil", [computed, loaded, missing])
def test_the_sample_is_named(spoil, workers):
    report = failure_of(train, spoil, workers)
    assert report["samples"] == ["7"] and "dataset index 7" in " ".join(report["notes"])
    first_use = "use" if workers else "collate"
    assert mark_at(report["blame"]) == (first_use if spoil is loaded else "blame")


@pytest.mark.parametrize("workers", [0, 2])
def test_order_and_random_numbers_stay_as_they_were(workers):
    def epoch():
        torch.manual_seed(0)
        batches = [
            (type(batch), batch["id"].tolist(), batch["x"].tolist())
            for batch in load(torch.clone, workers)
        ]
        return batches, torch.rand(1).item()

    plain = epoch()
    with torchblame.detect_anomaly():
        assert epoch() == plain


def test_a_batch_that_was_fetched_ahead_is_not_mistaken_for_the_current_one():
    def program():
        weight = torch.ones(1, requires_grad=True)
        for ids in list(DataLoader(range(6))):
            (weight / (ids - 3)).sum().backward()

    assert failure_of(program)["samples"] == ["3"]


def test_the_example_also_with_spawned_workers_and_no_command_line(tmp_path):
    example = ROOT / "examples/data_loader.py"
    assert run_watched(example, cwd=tmp_path)[1]["samples"] == ["21"]
    start = (
        "import torchblame; torchblame.set_detect_anomaly(True); "
        "torch.multiprocessing.set_start_method('spawn')"
    )
    source = (
        example.read_text()
        .replace("model = nn", f"{start}; model = nn")
        .replace("workers=2", "workers=1")
    )
    stderr = python(write_script(tmp_path, source)).stderr
    assert "dataset index 21" in stderr and "clip / clip.abs().max()" in stderr


class Masks:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.tensor([1.0, 1.0, 0.0]).log()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mask_stays_a_mask_through_a_loader(workers):
    def program():
        context = "fork" if workers else None
        (mask,) = DataLoader(Masks(), num_workers=workers, multiprocessing_context=context)
        scores = torch.tensor([0.0, 2.0, 3.0], requires_grad=True).log()  # <- blame
        (scores + mask)[0, :2].sum().backward()

    assert mark_at(failure_of(program)["blame"]) == "blame"


def test_a_spawned_worker_has_the_options_of_the_newest_scope(tmp_path):
    script = write_script(tmp_path, """
        import torch, torchblame
        def collate(_):
            torchblame.check_finite(torch.zeros(1).log())
        def handle(report):
            print("handled", flush=True)
        if __name__ == "__main__":
            for on_anomaly in ("warn", handle, lambda report: None):
                with torchblame.detect_anomaly(on_anomaly=on_anomaly):
                    list(torch.utils.data.DataLoader(
                        [0], num_workers=1, multiprocessing_context="spawn", collate_fn=collate))
    """)  # fmt: skip
    done, _ = run_watched(script)
    assert (done.returncode, done.stdout) == (0, "handled\n"), done.stderr
    assert done.stderr.count("AnomalyWarning: the checked tensor") == 2


def test_a_batch_of_plain_containers_costs_no_call_of_python():
    def calls_into(batch):
        called = []
        loader = DataLoader(range(4), 2, collate_fn=lambda _: batch)
        with torchblame.detect_anomaly():
            batches = iter(loader)
            next(batches)  # The dataset's line is looked up once for each epoch.
            sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
            list(batches)
            sys.setprofile(None)
        ours = os.path.dirname(torchblame.__file__)
        return {code.co_name for code in called if code.co_filename.startswith(ours)}

    records = [{"ids": list(range(512)), "x": (torch.ones(2), None)}] * 32
    assert calls_into(records) == {"fetch"}
    assert "values_of" in calls_into(collections.UserDict(x=torch.ones(2)))
