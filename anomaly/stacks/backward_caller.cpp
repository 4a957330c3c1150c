#include "anomaly/stacks/backward_caller.h"

#include <utility>

#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

struct BackwardCaller {
  Trace trace;
};

}  // namespace

Trace backward_caller() {
  return Locked<BackwardCaller>()->trace;
}

void set_backward_caller(Trace trace) {
  Locked<BackwardCaller>()->trace = std::move(trace);
}

}  // namespace torchblame::detail
