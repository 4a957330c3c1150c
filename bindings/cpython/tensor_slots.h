#pragma once

namespace torchblame::python {

/// Lets us see `Tensor.numpy`, `Tensor.tolist` and `Tensor.grad = None`, which run no op of their
/// own. Only the C functions behind them are replaced, and for good. So the methods stay the very
/// objects that the compiler and `__torch_function__` know, and tracebacks gain no frame.
void wrap_tensor_slots();

}  // namespace torchblame::python
