"""Trails that lead through a DataLoader, and loaders that have nothing to give."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from support import failure_of, mark_at, marks_of, text_of

with_and_without_workers = pytest.mark.parametrize("workers", [0, 1])


class Made(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.make(index)  # <- returned


def train(dataset, workers, **options):
    net = nn.Linear(4, 3)  # <- layer
    context = "fork" if workers else None  # Some of these datasets cannot be pickled.
    for x, y in DataLoader(
        dataset, 12, num_workers=workers, multiprocessing_context=context, **options
    ):
        x = x.clone()
        F.cross_entropy(net(x), y).backward()


def wide_tensor(index):
    return torch.from_numpy(np.ones(4)), 0  # <- made


def wide_array(index):
    return np.ones(4), 0


def narrow_label(index):
    return torch.ones(4), np.int32(1)


def too_many_features(index):
    return torch.ones(5), 0  # <- made


def label_with_a_dimension(index):
    return torch.ones(4), torch.tensor([1])  # <- made


def label_from_one(index):
    return torch.ones(4), torch.tensor(1 + index % 3)  # <- made


def plain_label(index):
    return torch.ones(4), 3 * (index == 23)


@with_and_without_workers
@pytest.mark.parametrize(
    ("make", "line"),
    [
        (wide_tensor, "made"),
        (wide_array, "returned"),
        (narrow_label, "returned"),
        (too_many_features, "made"),
        (label_with_a_dimension, "made"),
        (label_from_one, "made"),
        (plain_label, "returned"),
    ],
)
def test_an_operand_is_followed_to_its_dataset(make, line, workers):
    report = failure_of(train, Made(make), workers)
    assert mark_at(report["related"][0]) == line, text_of(report)
    assert ("in a DataLoader worker" in text_of(report)) == (workers > 0 and line == "made")


def test_a_dataset_is_found_inside_torchs_wrappers():
    dataset = ConcatDataset([Subset(Made(wide_array), range(12)), Made(wide_array)])
    assert mark_at(failure_of(train, dataset, 0)["related"][0]) == "returned"


@with_and_without_workers
def test_an_operand_is_followed_to_its_collator(workers):
    def collate(rows):
        x = torch.stack([row[0] for row in rows])
        return x.double(), torch.zeros(len(rows)).long()  # <- collated

    report = failure_of(lambda: train(Made(plain_label), workers, collate_fn=collate))
    assert mark_at(report["related"][0]) == "collated"


@with_and_without_workers
def test_a_dataset_of_tensors_leads_to_their_line(workers):
    def program():
        labels = torch.zeros(24, 1, dtype=torch.int64)  # <- labels
        train(TensorDataset(torch.ones(24, 4), labels), workers)

    assert mark_at(failure_of(program)["related"][0]) == "labels"


@with_and_without_workers
def test_a_label_out_of_range_shows_the_layer_and_its_own_sample(workers):
    report = failure_of(train, Made(plain_label), workers)
    assert marks_of(report, "operand_origin") == ["returned", "layer"]
    assert "the number of classes, 3, comes from here" in text_of(report)
    assert report["samples"] == ["23"] and report["help"] == []
    assert "subtract 1" in failure_of(train, Made(label_from_one), workers)["help"][0]


def test_an_id_out_of_range_shows_the_embedding_unless_it_is_negative():
    def program(token):
        table = nn.Embedding(5, 2)  # <- table
        table(torch.tensor([token]))  # <- ids

    assert marks_of(failure_of(program, 5), "operand_origin") == ["ids", "table"]
    assert marks_of(failure_of(program, -1), "operand_origin") == ["ids"]
    # Later runs meet a survey, which sees more ops, and CPython's specialised call of `__init__`.
    for _ in range(60):
        assert marks_of(failure_of(program, 6), "operand_origin") == ["ids", "table"]


@with_and_without_workers
def test_a_nan_that_a_dataset_writes_or_passes_on_has_the_datasets_line(workers):
    def written(index):
        x = torch.ones(4)
        x[1] = float("nan")  # <- written
        return x, 0

    assert mark_at(failure_of(train, Made(written), workers)["blame"]) == "written"
    loaded = Made(lambda index: (np.full(4, np.nan, np.float32), 0))
    assert marks_of(failure_of(train, loaded, workers), "sample") == ["returned"]


def test_the_sample_that_does_not_fit_is_not_cut_from_the_list():
    report = failure_of(train, Made(lambda index: (torch.ones(4 + (index == 11)), 0)), 0)
    assert "While loading dataset indices 11, 0," in text_of(report)


def dropping():
    return DataLoader(range(5), batch_size=8, drop_last=True)  # <- built


def mean_by_length():
    loader, total = dropping(), 0
    for batch in loader:
        total += batch.sum()
    return total / len(loader)


def mean_by_count():
    loaders, seen = {"valid": dropping()}, 0
    for batch in loaders["valid"]:
        seen += len(batch)
    share = 1 * seen
    return 1 / share


def last_batch():
    loader = dropping()
    for batch in loader:
        latest = batch
    return latest


class Trainer:
    def __init__(self):
        self.loader = dropping()

    def stacked(self):
        losses = []
        for batch in self.loader:
            losses.append(batch.sum())
        return torch.stack(losses)


@pytest.mark.parametrize(
    "program", [mean_by_length, mean_by_count, last_batch, lambda: Trainer().stacked()]
)
def test_an_empty_loader_gets_its_sizes_and_its_line(program):
    report = failure_of(program)
    assert report["blame"]["label"].endswith(
        "has no batches: its dataset has 5 samples, with batch_size=8 and drop_last=True"
    )
    assert marks_of(report, "loader") == ["built"]


def test_an_iterator_leads_to_its_loader():
    loader = []

    def program():
        loader.append(dropping())
        batches = iter(loader[0])
        next(batches)

    assert marks_of(failure_of(program), "loader") == ["built"]


def test_a_sampler_that_refuses_an_empty_dataset_is_explained():
    report = failure_of(lambda: DataLoader([], shuffle=True))
    assert report["blame"]["label"] == "the loader has no batches: its dataset has 0 samples"


def test_an_empty_loader_on_which_the_line_does_not_depend_is_not_mentioned():
    def program():
        loader, total, count = dropping(), 0, 0
        for batch in loader:
            total += batch.sum()
        return 1 / count

    report = failure_of(program)
    assert report["evidence"]["error"]["empty_loader"] is None and report["related"] == []
