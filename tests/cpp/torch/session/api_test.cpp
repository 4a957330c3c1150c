// The C++ API, in a process with no Python.

#include <gtest/gtest.h>
#include <torch/autograd.h>
#include <torch/nn/modules/linear.h>

#include <thread>

#include "torchblame/torchblame.h"

namespace {

using torchblame::DetectAnomaly;
using torchblame::Report;

struct Caught {
  Report report;
  std::string what;
};

template <class Error, class Work>
Caught catch_report(Work work) {
  try {
    work();
  } catch (const Error& error) {
    return {torchblame::report_of(error).value_or(Report()), error.what()};
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

torch::Tensor leaf(double value) {
  return torch::full({2}, value, torch::requires_grad());
}

bool relates(const Report& report, int line) {
  return std::ranges::any_of(report.related, [&](const auto& place) { return place.line == line; });
}

TEST(Guard, FindsABroadcastInTheLoss) {
  std::vector<Report> found;
  int line = 0;
  std::thread([&] {  // A new thread begins with a survey, whatever other tests have run.
    const DetectAnomaly guard(
        {.finding_handler = [&](const Report& each) { found.push_back(each); }});
    const auto predicted = torch::randn({4, 2}).mm(torch::ones({2, 1}, torch::requires_grad()));
    const auto error = predicted - torch::randn({4});
    line = __LINE__ - 1;
    error.square().mean().backward();
  })
      .join();
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].code, "broadcast");
  EXPECT_EQ(found[0].blame.line, line);
}

TEST(Guard, RefusesAnUnknownCode) {
  EXPECT_THROW(DetectAnomaly({.ignore = {"broadcasts"}}), c10::ValueError);
}

TEST(Guard, BlamesTheForwardLineOfABadGradient) {
  const DetectAnomaly guard;
  const auto root = leaf(0).sqrt();
  const int line = __LINE__ - 1;
  const auto [report, what] =
      catch_report<torchblame::AnomalyError>([&] { root.sum().backward(); });
  EXPECT_EQ(report.blame.file, __FILE__);
  EXPECT_EQ(report.blame.line, line);
  EXPECT_EQ(report.blame.phase, "backward");
  EXPECT_NE(what.find("const auto root = leaf(0).sqrt();"), std::string::npos) << what;
}

TEST(Guard, BlamesTheBirthOfABadLossWhoseGradientIsFinite) {
  const DetectAnomaly guard;
  const auto weight = leaf(-1);
  const auto logs = weight.log();
  const int line = __LINE__ - 1;
  const Report report =
      catch_report<torchblame::AnomalyError>([&] { logs.sum().backward(); }).report;
  EXPECT_EQ(report.message, "the loss is NaN, from the log of a negative number");
  EXPECT_EQ(report.blame.line, line);
  EXPECT_FALSE(weight.grad().defined());
}

TEST(Guard, BlamesTheSameLineWhenOnlyABadStepIsScanned) {
  const DetectAnomaly guard({.scan = torchblame::ScanMode::AtBackward});
  for (int step = 0; step < 3; ++step) leaf(1).log().sum().backward();
  const auto weight = leaf(-1);
  const auto loss = (weight.log() * 2).sum();
  const int line = __LINE__ - 1;
  const Report report = catch_report<torchblame::AnomalyError>([&] { loss.backward(); }).report;
  EXPECT_EQ(report.message, "the loss is NaN, from the log of a negative number");
  EXPECT_EQ(report.blame.line, line);
}

TEST(Guard, ShowsTheWriteAndTheSaveOfAnInPlaceError) {
  const DetectAnomaly guard;
  const auto saved = leaf(1).exp();
  saved.add_(1);
  const int line = __LINE__ - 1;
  const auto [report, what] = catch_report<c10::Error>([&] { saved.sum().backward(); });
  EXPECT_EQ(report.kind, "inplace");
  EXPECT_EQ(report.blame.line, line);
  EXPECT_TRUE(relates(report, line - 1));
  EXPECT_NE(what.find("ExpBackward0 saved it here"), std::string::npos) << what;
}

TEST(Guard, ShowsBothLinesInDoubleBackward) {
  const DetectAnomaly guard;
  const auto x = leaf(0);
  const auto y = x.pow(1.5).sum();
  const auto slope = torch::autograd::grad({y}, {x}, {}, true, true)[0];
  const int line = __LINE__ - 2;
  const Report report =
      catch_report<torchblame::AnomalyError>([&] { slope.sum().backward(); }).report;
  EXPECT_EQ(report.blame.line, line);
  EXPECT_TRUE(relates(report, line + 1));
}

TEST(Guard, KeepsTheTypeOfAHooksException) {
  const DetectAnomaly guard;
  const auto doubled = leaf(1) * 2;
  const int line = __LINE__ - 1;
  doubled.register_hook([](const torch::Tensor&) { throw std::domain_error("mine"); });
  const auto [report, what] = catch_report<std::domain_error>([&] { doubled.sum().backward(); });
  EXPECT_EQ(what, "mine");
  EXPECT_EQ(report.kind, "backward_error");
  EXPECT_EQ(report.blame.line, line);
}

TEST(Guard, NestsAndLeavesTorchsFlagsAsTheyWere) {
  int alarms = 0;
  {
    const DetectAnomaly outer({.handler = [&](const Report&) { ++alarms; }});
    {
      const DetectAnomaly inner({.check_nan = false});
      leaf(0).sqrt().sum().backward();
    }
    {
      const torchblame::Ignore ignore;
      leaf(0).sqrt().sum().backward();
    }
    EXPECT_EQ(alarms, 0);
    std::thread([] { leaf(0).sqrt().sum().backward(); }).join();
  }
  leaf(0).sqrt().sum().backward();
  EXPECT_EQ(alarms, 1);
  EXPECT_FALSE(torch::autograd::AnomalyMode::is_enabled());
  EXPECT_TRUE(torch::autograd::AnomalyMode::should_check_nan());
}

struct Net : torch::nn::Module {
  static constexpr int kLine = __LINE__ + 3;
  torch::Tensor forward(const torch::Tensor& x) {
    const auto hidden = first(x);
    return second(hidden);
  }
  torch::nn::Linear first = register_module("first", torch::nn::Linear(4, 3));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(5, 1));
};

Caught fail_in_step() {
  Net net;
  const auto x = torch::ones({2, 4});
  return catch_report<c10::Error>([&] {
    const torchblame::Step step(&net, 7, {{"x", x}});
    net.forward(x);
  });
}

TEST(Step, AddsContextToAnErrorThatCrossesIt) {
  const auto [report, what] = fail_in_step();
  EXPECT_EQ(report.blame.line, Net::kLine);
  EXPECT_EQ(report.blame.step, 7);
  EXPECT_NE(what.find("Net::forward"), std::string::npos) << what;
  EXPECT_NE(what.find("batch: {x: float32[2, 4] cpu}"), std::string::npos) << what;
}

TEST(Step, NamesTheModuleAndTheMismatchWhileWatching) {
  const DetectAnomaly guard;
  const Report report = fail_in_step().report;
  EXPECT_EQ(report.blame.module, "second");
  EXPECT_EQ(report.blame.label,
            "left operand [2, 3] has 3 in dimension 1, but right operand [5, 1] needs 5");
}

TEST(Step, LeavesAnErrorThatIsHandledInsideAlone) {
  const torchblame::Step step;
  EXPECT_EQ(catch_report<c10::Error>([] { torch::ones({2}) + torch::ones({3}); }).report.kind, "");
}

TEST(Check, GivesTheMessageThePositionAndTheLine) {
  torchblame::check(torch::ones({0}, torch::kBool));
  const auto condition = torch::arange(6).view({2, 3}) < 4;
  const int line = __LINE__ + 2;
  const auto failing = [&] {  // On a line of its own.
    torchblame::check(condition, "100% {small}");
  };
  const Report report = catch_report<torchblame::CheckError>(failing).report;
  EXPECT_EQ(report.message, "a check failed: 100% {small}");
  EXPECT_EQ(report.blame.label, "2 of 6 elements fail, the first at [1, 1]");
  EXPECT_EQ(report.blame.line, line);
  EXPECT_THROW(torchblame::check(torch::ones({1})), c10::TypeError);
  EXPECT_THROW(torchblame::check_finite(torch::zeros({1}).log()), torchblame::AnomalyError);
}

}  // namespace
