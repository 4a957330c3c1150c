#include "anomaly/base/frontend.h"

#include <atomic>

namespace torchblame::detail {
namespace {

std::atomic<Frontend*> installed_frontend{
    nullptr};  // The native one is set while the library loads.

}  // namespace

Frontend& frontend() {
  return *installed_frontend.load(std::memory_order_acquire);
}

void set_frontend(Frontend* replacement) {
  installed_frontend = replacement;
}

}  // namespace torchblame::detail
