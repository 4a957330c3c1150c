"""The test fails anyway; the flag says where. Run: pytest --torchblame with_pytest.py"""

import torch


def test_gradient_is_finite() -> None:
    weight = torch.zeros(3, requires_grad=True)
    length = weight.square().sum().sqrt()
    length.backward()
    assert weight.grad is not None and weight.grad.isfinite().all()
