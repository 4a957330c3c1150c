#include "anomaly/alarms/recovery.h"

#include <gtest/gtest.h>

namespace torchblame::detail {
namespace {

using enum GradientsNow;

TEST(Recovery, ClearingGradientsIsNotDealingWithThem) {
  const Conduct cleared{.had_bad_gradients = true, .gradients = Cleared, .has_optimizer = true};
  EXPECT_EQ(judge_conduct(cleared, Deadline::NextBackward), Outcome::NextBackward);
  Conduct tested = cleared;
  tested.has_tested = true;
  EXPECT_EQ(judge_conduct(tested, Deadline::NextBackward), Outcome::Withheld);
}

TEST(Recovery, ALoopThatHasNotClearedItsGradientsMayBeAccumulating) {
  const Conduct accumulating{.had_bad_gradients = true};
  EXPECT_EQ(judge_conduct(accumulating, Deadline::NextBackward), std::nullopt);
  EXPECT_EQ(judge_conduct(accumulating, Deadline::End), Outcome::End);
}

TEST(Recovery, ReadingAValueCountsOnlyIfAStepIsThenDropped) {
  Conduct read{.had_bad_gradients = true, .gradients = Cleared, .has_read = true};
  EXPECT_EQ(judge_conduct(read, Deadline::End), Outcome::End);
  read.has_optimizer = true;
  EXPECT_EQ(judge_conduct(read, Deadline::End), Outcome::Withheld);
}

}  // namespace
}  // namespace torchblame::detail
