// The released C++ interface. Most of this is tested by compiling it.

#include <gtest/gtest.h>

#include <concepts>

#include "torchblame/torchblame.h"

namespace released {

using namespace torchblame;
using Text = std::optional<std::string>;
using Lines = std::vector<std::string>;

static_assert(std::derived_from<Error, std::runtime_error>);
static_assert(std::derived_from<AnomalyError, Error> && std::derived_from<CheckError, Error>);
static_assert(std::default_initializable<DetectAnomaly> && std::default_initializable<Ignore> &&
              std::default_initializable<Step>);
static_assert(std::constructible_from<DetectAnomaly, Options>);
static_assert(std::constructible_from<Step, const torch::nn::Module*, std::optional<std::int64_t>,
                                      std::vector<std::pair<std::string, at::Tensor>>>);
static_assert(std::same_as<Step::Batch, std::vector<std::pair<std::string, at::Tensor>>>);
static_assert(requires(at::Tensor tensor, std::string_view message, std::exception error) {
  check(tensor);
  check(tensor, message);
  check(tensor, message, OnFail::Raise);
  check(tensor, message, OnFail::Trap);
  check(tensor, message, OnFail::Warn);
  check_finite(tensor);
  flush();
  { report_of(error) } -> std::same_as<std::optional<Report>>;
});

template <class Field, class Record>
constexpr bool has(Field Record::* /*member*/) {
  return true;
}

static_assert(has<bool>(&Options::check_nan) && has<OnAnomaly>(&Options::on_anomaly) &&
              has<std::function<void(const Report&)>>(&Options::handler) &&
              has<int>(&Options::max_skips));
static_assert(has<std::string>(&Frame::file) && has<int>(&Frame::line) &&
              has<std::string>(&Frame::function));
static_assert(has<std::string>(&Place::label) && has<Text>(&Place::file) &&
              has<std::optional<int>>(&Place::line) && has<Text>(&Place::function) &&
              has<Text>(&Place::module) && has<Text>(&Place::source) &&
              has<std::optional<int>>(&Place::column) &&
              has<std::optional<int>>(&Place::end_column));
static_assert(std::derived_from<Blame, Place> && has<Text>(&Blame::op) &&
              has<Text>(&Blame::phase) && has<std::optional<std::int64_t>>(&Blame::step) &&
              has<std::optional<std::int64_t>>(&Blame::rank) &&
              has<std::vector<Frame>>(&Blame::stack) && has<int>(&Blame::hidden_frames));
static_assert(has<std::string>(&Report::kind) && has<std::string>(&Report::message) &&
              has<Blame>(&Report::blame) && has<std::vector<Place>>(&Report::related) &&
              has<Lines>(&Report::facts) && has<Lines>(&Report::notes) &&
              has<Lines>(&Report::help) && has<std::vector<double>>(&Report::losses) &&
              has<Lines>(&Report::samples) && has<bool>(&Report::remote));

TEST(Released, OptionsKeepTheirOrderAndDefaults) {
  const Options defaults;
  EXPECT_TRUE(defaults.check_nan && !defaults.handler);
  EXPECT_EQ(defaults.on_anomaly, OnAnomaly::Raise);
  EXPECT_EQ(defaults.max_skips, 0);
  const Options by_position{false, OnAnomaly::Warn, nullptr, 3};
  EXPECT_EQ(by_position.max_skips, 3);
}

static_assert(has<ScanMode>(&Options::scan) && has<OnFinding>(&Options::on_finding) &&
              has<std::function<void(const Report&)>>(&Options::finding_handler) &&
              has<Lines>(&Options::ignore));
static_assert(has<std::string>(&Report::trend) && has<Text>(&Report::code));
static_assert(ScanMode::EveryOp != ScanMode::AtBackward && OnFinding::Raise != OnFinding::Off);

TEST(Released, TheOptionsOfScanningAndFindingsKeepTheirOrderAndDefaults) {
  const Options defaults;
  EXPECT_EQ(defaults.scan, ScanMode::Auto);
  EXPECT_EQ(defaults.on_finding, OnFinding::Log);
  EXPECT_TRUE(!defaults.finding_handler && defaults.ignore.empty());
  const Options by_position{true,           OnAnomaly::Raise, nullptr,    0, ScanMode::AtBackward,
                            OnFinding::Off, nullptr,          {"flat-op"}};
  EXPECT_EQ(by_position.ignore, Lines{"flat-op"});
}

TEST(Released, AProgramMayMakeAndRenderAReportOfItsOwn) {
  const Report report{"mine", "it broke", {}, {{"see here", "a.py", 4}}, {}, {"a note"}, {"mend"}};
  const AnomalyError error(report);
  EXPECT_STREQ(error.what(), "it broke\n\n  a.py:4   see here\n\n  a note\n  help: mend");
  EXPECT_EQ(to_string(error.report()), error.what());
  EXPECT_NE(to_string(report, true), to_string(report, false));
}

}  // namespace released
