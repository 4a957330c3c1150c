#include <gtest/gtest.h>

#include <limits>

#include "exceptions/report/diagnosis.h"
#include "exceptions/report/frames.h"
#include "exceptions/report/history.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

TEST(Render, ShowsAWholeReport) {
  const Stack stack{{"/py/runpy.py", 1, "run", Owner::Framework},
                    {"/a/train.py", 29, "main", Owner::User},
                    {"/torch/module.py", 5, "call", Owner::Framework, Role::ModuleCall, "gate"},
                    {"/a/model.py",
                     57,
                     "Gate.forward",
                     Owner::User,
                     Role::Plain,
                     {},
                     "\t\t名 = exp(x)  # !",
                     8,
                     14}};
  Report report{.message = "the loss is NaN", .facts = {"input: float16[8]"}, .help = {"subtract"}};
  report.losses = {3, 1, kNan};
  point_at(report.blame, stack);
  report.blame.label = "became +inf";
  report.related = {{"turned into NaN", "/b/model.py", 8}};
  EXPECT_EQ(to_string(report), R"(the loss is NaN

  /a/model.py:57 in gate (Gate.forward)
  57 | 名 = exp(x)  # !
     |      ^^^^^^ became +inf
     input: float16[8]

  /b/model.py:8   turned into NaN

  called from train.py:29 main   (1 torch frame hidden)
  loss █▁× sudden: 1 one step earlier
  help: subtract)");
}

TEST(Diagnosis, PointsFromAPackageToTheUsersOwnLine) {
  Diagnosis report;
  report.blame_stack(Stack{{"/a/train.py", 3, "main", Owner::User},
                           {"/site-packages/lib/loss.py", 9, "loss", Owner::Package}});
  EXPECT_EQ(report.blame.line, 9);
  ASSERT_EQ(report.related.size(), 1U);
  EXPECT_EQ(report.related[0].line, 3);
}

TEST(Render, EscapesWhatCouldSteerATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\r\n\"é\\\xff\xc2\x9b"), R"(a\x1b[2J\r\n"é\\xff\x9b)");
}

TEST(History, TellsDivergenceFromSpikesAndFromLossesThatCrossZero) {
  const auto growth = find_divergence(std::vector{1.0, 0.9, 0.8, 9.0, 400.0, 1e9, kNan});
  EXPECT_EQ(growth.value_or(Divergence{}).steps_ago, 3);
  EXPECT_FALSE(find_divergence(std::vector{1.0, 0.9, 0.8, 1e9}));
  EXPECT_TRUE(find_divergence(std::vector{1.0, 0.9, 0.8, 1e9, kNan}));
  EXPECT_FALSE(find_divergence(std::vector{1.0, 1e4, 1e4, 0.8, kNan}));
  EXPECT_FALSE(find_divergence(std::vector{0.5, -0.4, 1e-5, 0.6, -0.7, kNan}));
}

}  // namespace
}  // namespace torchblame::detail
