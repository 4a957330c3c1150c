// The op table and the list of unboxed ops, against torch's own dispatcher.

#include "anomaly/observer/dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <gtest/gtest.h>
#include <torch/version.h>

#include <set>

#include "anomaly/observer/unboxed_dispatch.h"
#include "anomaly/ops/op_table.h"

namespace torchblame::detail {
namespace {

TEST(Dispatch, EachRowNamesAnOp) {
  if (TORCH_VERSION_MINOR < 13) GTEST_SKIP() << "a row may be for an op that came later";
  std::set<std::string, std::less<>> stems;
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    stems.emplace(stem_of(op.name));
  }
  for (const OpRow& row : op_rows()) {
    // Python defines the `prims` ops, and a name of several words is that of a pseudo op.
    if (row.stem.find(' ') != std::string_view::npos || row.stem.starts_with("prims::")) continue;
    EXPECT_TRUE(stems.contains(row.stem)) << row.stem;
  }
}

TEST(Dispatch, EachUnboxedOpIsOneThatTheTableHasObserved) {
  register_kernels();
  for (const c10::OperatorName& name : unboxed_ops()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    ASSERT_TRUE(op) << name;
    EXPECT_NE(op->dumpState().find("BackendSelect: torchblame"), std::string::npos) << name;
  }
}

}  // namespace
}  // namespace torchblame::detail
