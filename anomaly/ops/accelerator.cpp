#include "anomaly/ops/accelerator.h"

#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {
Accelerator* installed_accelerator = nullptr;  // Set while the library loads.
}  // namespace

Accelerator& accelerator() {
  return installed_accelerator != nullptr ? *installed_accelerator : immortal<Accelerator>();
}

void set_accelerator(Accelerator* replacement) {
  installed_accelerator = replacement;
}

}  // namespace torchblame::detail
