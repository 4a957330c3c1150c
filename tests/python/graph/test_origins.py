"""An exception names the line that gave an operand the property that was rejected."""

import gc
import io
import runpy
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchblame
from support import failure_of, mark_at, marks_of, report_of, text_of, write_script
from support.remedies import leaf

PROGRAMS = []


def case(says):
    return lambda program: PROGRAMS.append(pytest.param(program, says, id=program.__name__))


def churn(ops=4000):
    for _ in range(ops):
        torch.ones(1) + 1


@case("the dtype float64 of y comes from here")
def dtype_before_the_loop():
    data = torch.from_numpy(np.ones((4, 2)))[1:] * 2  # <- origin
    churn()
    y = torch.ones(2) + data[torch.tensor([0, 1])].tanh()
    y @ torch.ones(2)


@case("the dtype float64")
def dtype_whose_source_has_died():
    data = torch.ones(2, dtype=torch.float64)  # <- origin
    churn()
    data = data + 1
    churn()
    nn.Linear(2, 1)(data)


@case("the dtype float64")
def dtype_in_a_long_list():
    odd = torch.ones(1).double()  # <- origin
    nn.Linear(7, 1)(torch.cat([*torch.ones(5, 1), odd, torch.ones(1)]))


@case("the dtype float64")
def dtype_from_another_thread():
    def produce():
        box.append(torch.ones(2).double())  # <- origin

    box = []
    thread = threading.Thread(target=produce)
    thread.start()
    thread.join()
    nn.Linear(2, 1)(box[0])


@case("the dtype complex64")
def complex_number():
    spectrum = torch.fft.fft(leaf(1.0, 2.0))  # <- origin
    torch.relu(spectrum * 2)


@case("the dtype float32 of ids")
def float_indices():
    ids = torch.arange(4) / 2  # <- origin
    ids = ids.flip(0)
    nn.Embedding(4, 2)(ids)


@case("the device meta")
def device():
    elsewhere = torch.ones(2).to("meta")  # <- origin
    torch.add(leaf(1.0, 2.0), elsewhere.exp())


@case("squeeze turned [1, 3, 1] into [3]")
def lost_dimension():
    with torch.no_grad():
        pooled = torch.ones(1, 3, 1).squeeze()  # <- origin
        torch.cat([nn.Linear(3, 2)(pooled).tanh(), torch.ones(1, 2)], -1)


@case("turned [2, 3, 4] into [2, 12]")
def flattened_size():
    flat = torch.ones(2, 3, 4).flatten(1)  # <- origin
    nn.Linear(10, 1)(F.dropout(flat.relu()))


@case("the size 7")
def size_in_seven_dimensions():
    x = torch.ones(1, 2, 1, 2, 1, 2, 7)  # <- origin
    torch.add(x.tanh() * 2, torch.ones(3))


@case("come from add here")
def labels_stacked_from_many_samples():
    samples = [torch.tensor(each) + 1 for each in (0, 0, 0, 0, 0, 1)]  # <- origin
    F.cross_entropy(torch.ones(6, 2), torch.stack(samples))


@case("the dtype float64")
def dtype_from_a_thread_whose_log_has_been_handed_on():
    def produce():
        box.append(torch.ones(2).double())  # <- origin

    box = []
    for work in (produce, churn, churn):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    nn.Linear(2, 1)(box[0])


@case("the size 5")
def size_of_a_layer():
    first = nn.Linear(5, 5)  # <- origin
    hidden = first(torch.ones(2, 3, 5)).transpose(0, 1)
    nn.Linear(4, 1)(hidden)


@case("the size 7")
def size_of_a_batch_through_layers():
    x = torch.ones(7, 3, 4)  # <- origin
    torch.add(nn.Sequential(nn.Linear(4, 7), nn.LayerNorm(7))(x), torch.ones(6, 3, 7))


@case("transpose turned [2, 3, 8] into [2, 8, 3]")
def wrong_order():
    x = torch.ones(2, 3, 8)
    x = x.transpose(1, 2)  # <- origin
    nn.Conv1d(3, 1, 1)(x * 2)


@case("the shape of x")
def failing_view():
    x = torch.ones(2, 5)  # <- origin
    x = x + 1
    x.view(3, 3)


@case("the shape of x")
def failing_before_any_op():
    x = torch.ones(2, 5)  # <- origin
    x.reshape(3, 3)


@case("come from add here")
def shifted_label():
    labels = torch.tensor([0, 1]) + 1  # <- origin
    F.cross_entropy(torch.ones(2, 2), labels[torch.tensor([1, 0])].clone())


@case("was last written to here")
def label_written_in_part():
    labels = torch.tensor([0, 1])
    labels[0] = 9  # <- origin
    F.cross_entropy(torch.ones(2, 2), labels)


@case("come from mul here")
def probability_out_of_range():
    chance = leaf(0.7) * 2  # <- origin
    F.binary_cross_entropy(chance.view(1, 1), torch.ones(1, 1))


@case("ran under inference_mode()")
def inference_tensor():
    with torch.inference_mode():
        table = torch.ones(4, 2)  # <- origin
    nn.Linear(2, 1)(table[:2])


@case("can be followed back to here, and no further")
def loaded():
    file = io.BytesIO()
    torch.save(torch.ones(2).double(), file)
    data = torch.load(io.BytesIO(file.getvalue()))  # <- origin
    nn.Linear(2, 1)(data)


@case("the dtype float64")
def imitated():
    model = torch.ones(2).double()  # <- origin
    nn.Linear(2, 1)(torch.zeros_like(model))


@case("was cut here, as int64 has no gradient")
def unused_input():
    x = leaf(1.0)
    codes = (x * 1).long()  # <- origin
    torch.autograd.grad(nn.Embedding(2, 1)(codes).sum(), x)


@case("the graph of the input was cut here")
def detached_input():
    x = leaf(1.0)
    hidden = x.exp().detach()  # <- origin
    torch.autograd.grad(hidden * leaf(2.0), x)


@case("was made here, after the output")
def input_sliced_afterwards():
    x = leaf(1.0, 2.0)
    y = x.exp().sum()
    torch.autograd.grad(y, x[:1])  # <- origin


@case("before that required grad")
def input_marked_too_late():
    x = torch.ones(1)
    y = x * leaf(2.0)  # <- origin
    torch.autograd.grad(y, x.requires_grad_())


@case("half turned float32 into float16")
def half_weights():
    model = nn.Linear(1, 1)
    model.half()  # <- origin
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    scaler.scale(model.weight.sum()).backward()
    scaler.step(torch.optim.SGD(model.parameters()))


@case("the shape of exp_avg of bias comes from here")
def state_of_another_model():
    old, new = nn.Linear(2, 2), nn.Linear(2, 3)
    optimizers = [torch.optim.Adam([each.bias], foreach=True) for each in (old, new)]
    (old.bias.sum() + new.bias.sum()).backward()
    optimizers[0].step()
    optimizers[1].load_state_dict(optimizers[0].state_dict())  # <- origin
    optimizers[1].step()


@pytest.mark.parametrize(("program", "says"), PROGRAMS)
def test_the_origin_comes_first(program, says):
    report = failure_of(program)
    first = report["related"][0] if report["related"] else {"file": None, "line": None}
    assert mark_at(first) == "origin" and says in first["label"], text_of(report)
    assert "# <- origin" in first["source"]


def test_both_sides_are_shown_with_the_line_that_made_the_suspect():
    def program():
        layer = nn.Linear(2, 1)  # <- weight
        x = torch.ones(2).double()  # <- input
        x = x + 1  # <- made
        layer(x)

    report = failure_of(program)
    assert marks_of(report, "operand_origin") == ["input", "weight"]
    assert marks_of(report, "operand_maker") == ["made"]


def test_what_was_made_before_watching_has_no_origin():
    x, layer = torch.ones(2).double(), nn.Linear(2, 1)
    report = failure_of(layer, x)
    assert report["related"] == [] and "Where the dtype float64 of" in text_of(report)


def test_a_dead_tensors_address_gives_no_origin_to_the_next():
    def program():
        for _ in range(200):
            torch.ones(2, dtype=torch.int32)
        unseen = [torch.empty(2, dtype=torch.int32) for _ in range(200)]
        for each in unseen[::10]:
            with pytest.raises(RuntimeError) as caught, torchblame.step():
                each.softmax(0)
            assert report_of(caught.value)["evidence"]["offenders"][0]["introduction"] is None

    with torchblame.detect_anomaly():
        program()


def test_values_that_an_unseen_op_has_changed_have_no_origin():
    with torchblame.detect_anomaly():
        ids = torch.tensor([0, 1])
    ids.add_(5)
    assert marks_of(failure_of(nn.Embedding(2, 1), ids), "operand_origin") == []


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_label_gets_its_dataset_index(workers):
    labels = torch.zeros(50, 3, dtype=torch.int64)
    labels[37, 2] = 5

    def program():
        for batch in DataLoader(labels, batch_size=4, shuffle=True, num_workers=workers):
            F.cross_entropy(torch.ones(batch.numel(), 2), batch.view(-1))

    assert failure_of(program)["samples"] == ["37"]


def test_a_library_that_refuses_a_nan_gets_its_birth():
    def program():
        x = torch.zeros(2) / 0  # <- blame
        np.asarray_chkfinite((x + 1).numpy()[1:])  # <- raised

    report = failure_of(program, raises=ValueError)
    assert (mark_at(report["blame"]), marks_of(report, "rejection")) == ("blame", ["raised"])
    assert "torch rejected" not in report["message"]


def test_a_nan_that_the_library_was_not_given_is_not_blamed():
    def refuse():
        return np.asarray_chkfinite([np.nan])  # <- raised

    harmless = []
    with torchblame.detect_anomaly():
        harmless.append(torch.zeros(2) / 0)
    assert failure_of(refuse, raises=ValueError)["evidence"]["birth"] is None


def test_neither_the_records_nor_a_report_keep_a_tensor_alive():
    with torchblame.detect_anomaly():
        array = np.ones(2)
        x, alive = torch.from_numpy(array), weakref.ref(array)
        del array
        churn()
        try:
            with torchblame.step():
                x @ torch.ones(2)
        except RuntimeError as error:
            assert report_of(error)["evidence"]["offenders"]
        del x
        gc.collect()
        assert alive() is None


def test_a_large_dataset_leaves_room_for_later_tensors():
    def program():
        samples = [torch.ones(1) for _ in range(40_000)]
        late = torch.ones(2).double()  # <- origin
        churn()
        nn.Linear(2, 1)(late * samples[0])

    assert marks_of(failure_of(program), "operand_origin")[0] == "origin"


@pytest.mark.parametrize("folder", ["plain", "torch", "données", "学习"])
def test_the_name_of_a_projects_folder_changes_no_origin(folder, tmp_path):
    (tmp_path / folder).mkdir()
    script = write_script(tmp_path / folder, """
        import torch
        def program():
            x = torch.ones(4, 6)
            x = x.reshape(8, 3)  # <- origin
            x = x.tanh()
            torch.nn.Linear(6, 1)(x)
    """)  # fmt: skip
    report = failure_of(runpy.run_path(str(script))["program"])
    assert marks_of(report, "operand_origin")[0] == "origin", text_of(report)
