"""Watching changes no result, and holds no tensor."""

import contextlib
import itertools
import os
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torchblame
from support import pass_scanned_steps, run_watched, write_script

pytestmark = pytest.mark.filterwarnings("ignore")

WHOLE = bool(os.environ.get("TORCHBLAME_ALL_OPS"))
SAMPLED_OPS, SAMPLED_INPUTS = (None, None) if WHOLE else (25, 4)


def bits_of(result):
    if not torch.is_tensor(result):
        return repr(result)
    dense = result.detach().to_dense().resolve_conj().resolve_neg()
    flat = dense.clone(memory_format=torch.contiguous_format).as_strided([dense.numel()], [1])
    return dense.shape, dense.dtype, dense.stride(), flat.view(torch.uint8).numpy().tobytes()


def results_and_gradients(function, sample):
    arguments = tree_leaves((sample.input, sample.args, sample.kwargs))
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    results = tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
    roots = [each for each in results if torch.is_tensor(each) and each.requires_grad]
    if roots and leaves:
        ones = [torch.ones_like(root) for root in roots]
        results += torch.autograd.grad(roots, leaves, ones, allow_unused=True)
    return results


def outcomes(op, dtype):
    """For each sample and variant, the bits of the results and gradients, or the kind of error."""
    variants = [op]
    if op.inplace_variant:
        variants.append(lambda x, *args, **kwargs: op.inplace_variant(x.clone(), *args, **kwargs))
    requires_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", dtype, requires_grad=requires_grad)
    for sample in itertools.islice(samples, SAMPLED_INPUTS):
        if sample.kwargs.get("driver") == "gelsy":  # It differs between two unwatched runs too.
            continue
        for variant in variants:
            torch.default_generator.manual_seed(0)
            try:
                results = results_and_gradients(variant, sample)
            except Exception as error:
                yield type(error)
            else:
                yield [bits_of(result) for result in results]


@pytest.mark.parametrize(
    ("dtype", "scan"),
    [
        *((each, "every_op") for each in ("float32", "bfloat16", "complex64", "int64")),
        ("float32", "at_backward"),
    ],
)
def test_opinfo_results_are_bitwise_equal(dtype, scan, capfd):
    from torch.testing._internal.common_methods_invocations import op_db

    generator, dtype = random.Random(dtype), getattr(torch, dtype)
    # The results of these are whatever the memory held.
    ops = [op for op in op_db if "empty" not in op.name and not op.name.startswith("resize")]
    ops = [op for op in ops if op.supports_dtype(dtype, "cpu")]
    changed, calls, errors = [], 0, 0
    for op in generator.sample(ops, SAMPLED_OPS or len(ops)):
        plain = list(outcomes(op, dtype))
        pass_scanned_steps()
        with torchblame.detect_anomaly(on_anomaly="warn", scan=scan):
            if list(outcomes(op, dtype)) != plain:
                changed.append(op.full_name)
        calls += len(plain)
        errors += sum(isinstance(each, type) for each in plain)
    assert errors < calls / 2
    assert changed == [] and "could not observe" not in capfd.readouterr().err
    print(f"{dtype}: {SAMPLED_OPS or len(ops)} ops, {calls} calls")


def peak_tensor_bytes(scope):
    model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(48, 32), batch_size=16)
    with torch.autograd.profiler.profile(profile_memory=True) as profile, scope:
        for batch in loader:
            optimizer.zero_grad()
            model(batch, torch.ones(16, 16).tril().log()).square().mean().backward()
            optimizer.step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def test_peak_tensor_memory_is_the_same_to_the_byte():
    plain = peak_tensor_bytes(contextlib.nullcontext())
    assert peak_tensor_bytes(torchblame.detect_anomaly()) == plain > 100_000


def test_a_profile_with_stacks_reads_no_freed_code(tmp_path):
    script = write_script(
        tmp_path,
        """
        from torch.profiler import profile, record_function
        with profile(with_stack=True) as recorded, record_function("step"):
            pass
        print(*(event.name for event in recorded.events()), sep="\\n")
        """,
    )
    done, _ = run_watched(script)
    assert done.returncode == 0, done.stderr
    assert "step" in done.stdout.splitlines()
    assert "_cupti_monitor.py(0)" not in done.stdout  # Line 0 is the code of a module itself.


def test_a_parameter_that_was_given_an_inf_can_still_be_swapped():
    with torchblame.detect_anomaly():
        head = nn.Linear(2, 2)
        with torch.no_grad():
            head.bias.copy_(torch.tensor([0.0, 1.0]).log())
        torch.utils.swap_tensors(head.bias, nn.Parameter(torch.ones(2)))
    assert head.bias.tolist() == [1, 1]


@pytest.mark.parametrize("has_own_switch", [False, True])
def test_torchs_hint_about_an_overwritten_tensor_keeps_its_words(has_own_switch):
    def message():
        with torch.autograd.set_detect_anomaly(has_own_switch), pytest.raises(RuntimeError) as info:
            torch.ones(2, requires_grad=True).sigmoid().mul_(2).sum().backward()
        return str(info.value)

    with torchblame.detect_anomaly():
        watched = message()
    assert watched == message() and "Hint" in watched
