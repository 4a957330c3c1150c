#include "anomaly/base/frontend.h"

#include <atomic>
#include <unordered_set>
#include <utility>

namespace torchblame::detail {
namespace {

std::atomic<Frontend*> installed_frontend{
    nullptr};  // The native one is set while the library loads.

}  // namespace

std::vector<at::Tensor> parameters_in(std::vector<StateTensor> state) {
  std::vector<at::Tensor> parameters;
  std::unordered_set<const void*> seen;
  for (auto& [tensor, role] : state) {
    if (role == TensorRole::Parameter && seen.insert(tensor.unsafeGetTensorImpl()).second)
      parameters.push_back(std::move(tensor));
  }
  return parameters;
}

Frontend& frontend() {
  return *installed_frontend.load(std::memory_order_acquire);
}

void set_frontend(Frontend* replacement) {
  installed_frontend = replacement;
}

}  // namespace torchblame::detail
