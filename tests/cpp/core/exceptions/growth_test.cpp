#include "exceptions/report/growth.h"

#include <gtest/gtest.h>

namespace torchblame::detail {
namespace {

SizeHistory history_of(std::initializer_list<float> weights) {
  SizeHistory history;
  for (const float weight : weights) history.push_back({std::ssize(history) + 1, weight, 1, 0.1F});
  return history;
}

TEST(WeightGrowth, IsNotAWeightThatLeavesZero) {
  EXPECT_FALSE(find_growth(std::vector<SizeHistory>{history_of({0, 1e-6F, 1e-3F, 0.5F, 2})}, {}));
}

TEST(WeightGrowth, CountsForLessWhileTheLossFalls) {
  const std::vector<SizeHistory> weights{history_of({1, 10, 100, 1000})};
  EXPECT_TRUE(find_growth(weights, std::vector{5.0, 5.0, 5.0, 5.0}));
  EXPECT_FALSE(find_growth(weights, std::vector{5.0, 3.0, 2.0, 1.0}));
}

TEST(WeightGrowth, HasALeaderOnlyIfOneBeganBeforeTheOthers) {
  const SizeHistory late = history_of({1, 1, 1, 1e3F, 1e9F});
  const auto staggered = find_growth(std::vector{late, history_of({1, 1, 50, 1e3F, 1e4F})}, {});
  EXPECT_EQ(staggered.value_or(WeightGrowth{}).leader, 1U);
  EXPECT_TRUE(staggered.value_or(WeightGrowth{}).has_grown_first);
  const WeightGrowth together = find_growth(std::vector{late, late}, {}).value_or(WeightGrowth{});
  EXPECT_EQ(together.grown, 2);
  EXPECT_FALSE(together.has_grown_first);
}

}  // namespace
}  // namespace torchblame::detail
