// The public C++ interface to scopes.

#include <c10/util/Exception.h>

#include <memory>
#include <utility>

#include "anomaly/alarms/queued.h"
#include "anomaly/base/blocks.h"
#include "anomaly/base/progress.h"
#include "anomaly/session/engine.h"
#include "anomaly/session/finite_checks.h"
#include "anomaly/session/native_errors.h"
#include "anomaly/session/native_frontend.h"
#include "anomaly/session/scope.h"
#include "anomaly/stacks/native_frames.h"
#include "exceptions/rules/silencing.h"
#include "torchblame/anomaly.h"

namespace torchblame {

DetectAnomaly::DetectAnomaly(Options options) : id_(detail::next_tick()) {
  TORCH_CHECK_VALUE(options.max_skips >= 0, "max_skips must not be negative");
  const auto unknown = detail::first_unknown_code(options.ignore);
  TORCH_CHECK_VALUE(!unknown, detail::unknown_code_text(unknown.value_or("")));
  TORCH_CHECK(!detail::frontend().is_native() || !detail::engine_belongs_to_python(),
              "in a Python process, import torchblame before using its C++ guards");
  detail::trace_native_errors();
  detail::open_scope(id_, std::make_shared<detail::Policy>(std::move(options)));
}

DetectAnomaly::~DetectAnomaly() {
  if (std::uncaught_exceptions() > exceptions_) detail::explain_native_error_in_flight();
  try {
    detail::log_queued(nullptr);
  } catch (const std::exception& error) {
    TORCH_WARN("torchblame: an alarm's handler failed: ", error.what());
  }
  detail::close_scope(id_);
}

Ignore::Ignore() {
  detail::open_thread_block(detail::Block::Kind::Ignore);
}

Ignore::~Ignore() {
  detail::close_thread_block(detail::Block::Kind::Ignore);
}

Step::Step(const torch::nn::Module* model, std::optional<std::int64_t> index, Batch batch) {
  detail::trace_native_errors();
  detail::open_native_step(model, index, std::move(batch));
}

Step::~Step() {
  if (std::uncaught_exceptions() > exceptions_) detail::explain_native_error_in_flight();
  detail::close_native_step();
}

void check_finite(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.defined(), "check_finite expects a tensor, got an undefined one");
  detail::use_native_frames();
  detail::check_finite_now(tensor);
}

void flush() {
  detail::settle(detail::active_policy().get());
}

}  // namespace torchblame
