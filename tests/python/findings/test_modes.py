import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset

from support import mark_at
from support.findings import (
    Programs,
    adam,
    assert_found,
    assert_quiet,
    batch,
    findings_of,
    fit,
    train,
)

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike


def with_dropout():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def trained(model):
    optimizer = adam(model)
    train(optimizer, lambda: fit(model), steps=3)
    return model, optimizer


def score(model):
    with torch.no_grad():
        return fit(model).item()


class Functional(nn.Linear):
    def __init__(self, way):
        super().__init__(6, 3)
        self.way, self.rate = way, 0.3

    def forward(self, x):
        return super().forward(getattr(self, self.way)(x))

    def by_default(self, x):
        return F.dropout(x, self.rate)  # <- blame

    def attending(self, x):
        x = x[None]
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate)[0]  # <- blame

    def always(self, x):
        return F.dropout(x, self.rate, training=True)

    def by_mode(self, x):
        return F.dropout(x, self.rate, self.training)


@fault("wrong-mode", "training goes on in evaluation mode")
def left_in_evaluation_mode():
    model, optimizer = trained(with_dropout())
    model.eval()  # <- blame
    score(model)
    train(optimizer, lambda: fit(model), steps=5)


@fault("wrong-mode", "training goes on in evaluation mode")
def one_of_six_models_is_left_in_evaluation_mode():
    pairs = [trained(with_dropout()) for _ in range(6)]
    pairs[-1][0].eval()  # <- blame
    score(pairs[-1][0])
    for model, optimizer in pairs * 5:
        train(optimizer, lambda model=model: fit(model), steps=1)


@fault("wrong-mode", "pass training=self.training")
def functional_dropout():
    model, _ = trained(Functional("by_default"))
    score(model.eval())
    model.train()


@fault("wrong-mode", "dropout_p=p if self.training")
def dropout_of_attention_at_the_end():
    score(trained(Functional("attending"))[0].eval())


@fault("wrong-mode", "is evaluated in training mode", "eval() was called here")
def train_undoes_eval():
    model, _ = trained(with_dropout())
    model.eval()
    model.train()  # <- blame
    score(model), score(model)


def predictions(model, batches):
    with torch.no_grad():
        results = torch.cat([model(each) for each in batches])
    results.argmax(1)
    return results


@fault("wrong-mode", "is evaluated in training mode")
def a_helper_undoes_eval_before_each_of_three_loaders():
    def show_weights(model):
        if model[0].weight.numel():
            model.train()  # <- blame

    model, optimizer = trained(with_dropout())
    for _ in range(3):
        for _ in ("training", "validation", "test"):
            model.eval()
            show_weights(model)
            predictions(model, DataLoader(batch()[0], 4))
        train(optimizer, lambda: fit(model), steps=2)


@fault("wrong-mode", "is evaluated in training mode")
def train_undoes_eval_before_a_validation_that_is_longer_than_the_log():
    model = trained(with_dropout())[0]
    model.eval()
    model.train()  # <- blame
    predictions(model, DataLoader(torch.randn(4000, 6), 4))


@fault("wrong-mode", "is evaluated in training mode")
def train_undoes_eval_before_one_pass_over_slices():
    model, x = trained(with_dropout())[0], batch()[0]
    model.eval()
    model.train()  # <- blame
    predictions(model, (x[i : i + 4] for i in (0, 4, 8)))


@fault("wrong-mode", "is evaluated in training mode")
def train_undoes_eval_before_batches_that_were_cut_long_before():
    batches = batch()[0].split(4)
    model = trained(with_dropout())[0]
    model.eval()
    model.train()  # <- blame
    predictions(model, batches)


class Prepared(nn.Module):
    """Its first layer is given what other ops have made of the input."""

    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.table, self.layers = prepare, nn.Embedding(999, 6), with_dropout()

    def forward(self, x):
        return self.layers(self.prepare(self, x))


MEAN = torch.zeros(6)
PREPARATIONS = {
    "none": lambda _, x: x,
    "view": lambda _, x: x.view(-1, 2, 3).flatten(1),
    "normalised": lambda _, x: (x - MEAN) / 2,
    "layer_norm": lambda _, x: F.layer_norm(x, [6]),
    "dropout": lambda model, x: F.dropout(x, 0.1, model.training),
    "embedding": lambda model, x: (
        model.table(x.abs().sum(1).long()) + model.table(torch.arange(len(x)))
    ),
}
DISTINCT_BATCHES = {
    "one": lambda x: [x],
    "slices": lambda x: (x[i : i + 5] for i in range(0, len(x), 5)),
    "drawn": lambda x: (batch()[0] for _ in range(5)),
    "part_of_a_dataset": lambda x: DataLoader(Subset(x, range(20)), 4),
    "arrays": lambda x: DataLoader(list(x.numpy()), 4),
}
SAME_BATCHES = {
    "whole": lambda x: [x] * 5,
    "part": lambda x: [x[:4]] * 5,
    "part_cut_anew": lambda x: (x[:4] for _ in range(5)),
    "slices": lambda x: (x[i : i + 12] for i in [0, 12, 24, 36] * 5),
    "array": lambda x: (torch.from_numpy(each) for each in [x.numpy()] * 5),
    "list": lambda x: (torch.tensor(each) for each in [x.tolist()] * 5),
    "joined": lambda x: [torch.cat([x] * 5)],
    "stacked": lambda x: [torch.stack([x] * 5).flatten(0, 1)],
}


def passes_after_an_undone_eval(preparation, batches_of):
    x = torch.randn(48, 6)
    model = trained(Prepared(PREPARATIONS[preparation]))[0]
    model.eval()
    model.train()  # <- blame
    predictions(model, batches_of(x))


@fault("wrong-mode", "is evaluated in training mode")
def one_function_for_training_and_validation():
    def run_epoch(model, optimizer=None):
        model.train()  # <- blame
        if optimizer:
            return train(optimizer, lambda: fit(model), steps=2)
        return score(model)

    model = with_dropout()
    optimizer = adam(model)
    for _ in range(2):
        run_epoch(model, optimizer)
        model.eval()
        run_epoch(model)


@fault("wrong-mode", "is evaluated in training mode")
def loaders_with_workers_for_validation_and_the_next_epoch():
    model, optimizer = trained(with_dropout())
    validation, training = (DataLoader(batch()[0], 4, num_workers=1) for _ in range(2))
    model.eval()
    model.train()  # <- blame
    predictions(model, validation)
    model.train()
    for _ in training:
        train(optimizer, lambda: fit(model), steps=1)


@fault("wrong-mode", "is evaluated in training mode")
def three_loaders_with_workers_over_one_dataset():
    (model, _), x = trained(with_dropout()), batch()[0]
    model.eval()
    model.train()  # <- blame
    for size in (3, 4, 6):
        predictions(model, DataLoader(x, size, num_workers=1))


@look_alike
def validation_between_steps():
    model, optimizer = trained(with_dropout())
    train(optimizer, lambda: fit(model), after=lambda: (score(model.eval()), model.train()))


@look_alike
def always_trained_in_evaluation_mode():
    model, optimizer = trained(with_dropout().eval())
    model.train()
    score(model.eval())
    train(optimizer, lambda: fit(model))


@look_alike
def last_steps_without_dropout():
    model, optimizer = trained(with_dropout())
    model.eval()
    train(optimizer, lambda: fit(model))


@look_alike
def no_layer_has_a_mode():
    model, optimizer = trained(nn.Linear(6, 3))
    score(model.eval())
    train(optimizer, lambda: fit(model))


@look_alike
def frozen_statistics():
    model, optimizer = trained(with_dropout())
    score(model.eval())
    model.train()[1].eval()
    train(optimizer, lambda: fit(model))


@look_alike
def a_teacher_stays_in_evaluation_mode():
    (teacher, _), (student, optimizer) = trained(with_dropout()), trained(with_dropout())
    teacher.eval()
    train(optimizer, lambda: fit(student), after=lambda: score(teacher))


@look_alike
def dropout_that_names_its_mode():
    for way in ("always", "by_mode"):
        score(trained(Functional(way))[0].eval())


@look_alike
def sampling_with_dropout():
    model, x = trained(with_dropout())[0], batch()[0]
    model.eval()
    model.train()
    with torch.no_grad():
        torch.stack([model(x) for _ in range(4)]).std(0)


@look_alike
def votes_on_an_input_that_was_made_long_before():
    x = torch.ones(12, 6)
    model = trained(with_dropout())[0]
    model.eval()
    model.train()
    predictions(model, [x] * 5)


@look_alike
def sampling_whose_passes_are_longer_than_the_log():
    layers = (each for _ in range(60) for each in (nn.Linear(6, 6), *[nn.Tanh()] * 99))
    model = trained(nn.Sequential(*layers, with_dropout()))[0]
    model.eval()
    model.train()
    for x in DataLoader(torch.ones(4, 6), 4):
        predictions(model, [x] * 5)


@look_alike
def sampling_over_more_batches_than_the_log_holds():
    batches = torch.ones(4000, 6).split(4)
    model = trained(with_dropout())[0]
    model.eval()
    model.train()
    predictions(model, batches * 4)


@look_alike
def sampling_that_switches_for_each_pass():
    model, x = trained(with_dropout())[0], batch()[0]
    for _ in range(4):
        model.eval()
        model.train()
        predictions(model, [x + 0])


@look_alike
def sampling_over_a_loader():
    model, loader = trained(with_dropout())[0], DataLoader(batch()[0], 4)
    model.eval()
    model.train()
    torch.stack([predictions(model, loader) for _ in range(4)]).std(0)


@look_alike
def sampling_over_a_loader_with_workers():
    for persistent_workers in (False, True):
        model = trained(with_dropout())[0]
        loader = DataLoader(batch()[0], 4, num_workers=1, persistent_workers=persistent_workers)
        model.eval()
        model.train()
        torch.stack([predictions(model, loader) for _ in range(4)]).std(0)


@look_alike
def sampling_over_slices():
    model, x = trained(with_dropout())[0], batch()[0]
    model.eval()
    model.train()
    torch.stack([predictions(model, (x[i : i + 4] for i in (0, 4, 8))) for _ in range(4)]).std(0)


@look_alike
def sampling_in_one_pass():
    ways = (
        lambda x: x.expand(5, -1, -1).flatten(0, 1),
        lambda x: x.repeat(5, 1),
        lambda x: x.repeat_interleave(5, 0),
    )
    for way in ways:
        model, x = trained(with_dropout())[0], batch()[0]
        model.eval()
        model.train()
        predictions(model, [way(x)])


@look_alike
def pseudo_labels_for_the_next_step():
    (model, optimizer), x = trained(with_dropout()), batch()[0]
    model.eval()
    model.train()
    train(
        optimizer, lambda: F.cross_entropy(target=predictions(model, [x]).argmax(1), input=model(x))
    )


@look_alike
def passes_whose_results_nobody_reads():
    model = trained(with_dropout())[0].eval()
    model[1].momentum = None  # The layer then reads its count of batches as a number.
    model.train()
    with torch.no_grad():
        model(batch()[0]), model(batch()[0])


@look_alike
def dropout_is_switched_on_and_off_again():
    def explore(model):
        model.train()
        score(model)
        model.eval()

    explore(trained(with_dropout())[0].eval())


@look_alike
def dropout_is_chosen_by_a_condition(explores=True):
    model = trained(with_dropout())[0]
    model.eval()
    if explores:
        model.train()
    score(model)


@look_alike
def dropout_is_chosen_by_an_argument(explores=True):
    model = trained(with_dropout())[0]
    model.eval()
    model.train(explores)
    score(model)


@look_alike
def statistics_are_estimated_afresh():
    model = trained(with_dropout())[0].eval()
    torch.optim.swa_utils.update_bn([batch()[0], batch()[0]], model)


@pytest.mark.parametrize("program", programs.faulty)
def test_a_fault_is_found(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_not(program):
    assert_quiet(program)


@pytest.fixture
def new_line(monkeypatch):
    """Only the first calls from a line are examined, and the tests below share theirs."""
    monkeypatch.setattr("torchblame._runtime.modes._looks", collections.Counter())


@pytest.mark.usefixtures("new_line")
@pytest.mark.parametrize("preparation", PREPARATIONS)
@pytest.mark.parametrize("batches", DISTINCT_BATCHES)
def test_passes_over_distinct_data_are_a_validation(preparation, batches):
    found = findings_of(passes_after_an_undone_eval, preparation, DISTINCT_BATCHES[batches])
    assert [(each["code"], mark_at(each["blame"])) for each in found] == [("wrong-mode", "blame")]


@pytest.mark.usefixtures("new_line")
@pytest.mark.parametrize("preparation", PREPARATIONS)
@pytest.mark.parametrize("batches", SAME_BATCHES)
def test_passes_over_the_same_data_are_sampling(preparation, batches):
    assert findings_of(passes_after_an_undone_eval, preparation, SAME_BATCHES[batches]) == []
