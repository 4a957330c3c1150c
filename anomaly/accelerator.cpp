#include "anomaly/accelerator.h"

#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {
Accelerator* installed = nullptr;  // Set while the library loads.
}  // namespace

Accelerator& accelerator() {
  return installed != nullptr ? *installed : immortal<Accelerator>();
}

void set_accelerator(Accelerator* replacement) {
  installed = replacement;
}

}  // namespace torchblame::detail
