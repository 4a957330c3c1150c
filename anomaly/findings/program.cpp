#include "anomaly/findings/program.h"

#include <atomic>

#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

std::atomic<Program*> installed_program{nullptr};

}  // namespace

Program& program() {
  Program* installed = installed_program;
  return installed != nullptr ? *installed : immortal<Program>();
}

void set_program(Program* replacement) {
  installed_program = replacement;
}

}  // namespace torchblame::detail
