// Fails each test in which torchblame has swallowed an error of its own.

#include "anomaly/base/own_errors.h"

#include <gtest/gtest.h>

namespace {

class OwnErrorListener final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    before_ = torchblame::detail::own_error_count();
  }

  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    EXPECT_EQ(torchblame::detail::own_error_count(), before_) << "an error was swallowed";
  }

  std::int64_t before_ = 0;
};

[[maybe_unused]] const bool is_listening =
    (testing::UnitTest::GetInstance()->listeners().Append(new OwnErrorListener()), true);

}  // namespace
