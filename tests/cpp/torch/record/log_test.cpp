// The log of ops, the graph that is built from it, the walks over that, and the budget of an op.

#include "anomaly/record/log.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "anomaly/graph/cuts.h"
#include "anomaly/graph/forms.h"
#include "anomaly/graph/paths.h"
#include "anomaly/record/arguments.h"
#include "anomaly/record/thread_log.h"
#include "torchblame/anomaly.h"

// The sanitizer has an allocator of its own.
#ifndef __SANITIZE_ADDRESS__
namespace {
thread_local std::int64_t allocations = 0;
}

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* block = std::malloc(bytes)) return block;
  throw std::bad_alloc();
}
void operator delete(void* block) noexcept {
  std::free(block);
}
void operator delete(void* block, std::size_t /*bytes*/) noexcept {
  std::free(block);
}
#endif

namespace torchblame::detail {
namespace {

// Each thread has one frame, whose line a test sets.
class Lines final : public FrameSource {
 public:
  std::optional<std::size_t> walk(std::span<RawFrame, kMaxFrames> frames,
                                  bool /*may_wait*/) override {
    ++walks;
    frames[0] = {&program_.at(line), &program_.at(line), nullptr};
    return 1;
  }
  ShortWalk walk_to_caller(std::span<RawFrame, kMaxFrames> frames) override {
    return {walk(frames, false).value()};
  }
  std::optional<const void*> running_position() override { return &program_.at(line); }
  void keep(std::span<const KeptFrame> /*frames*/) override {}
  void drop(std::span<const KeptFrame> /*frames*/) override {}
  Stack resolve(std::span<const KeptFrame> frames) override {
    const auto* position = static_cast<const char*>(frames.back().raw.position);
    return {{.line = static_cast<int>(position - program_.data())}};
  }

  static inline thread_local int line = 0;
  static inline thread_local int walks = 0;

 private:
  std::array<char, 16> program_{};
};

Options quiet(ScanMode scan) {
  return {.scan = scan, .on_finding = OnFinding::Off};
}

int line_of(const Value* value) {
  return value == nullptr ? -1 : value->trace.resolve().at(0).line;
}

void churn(int ops) {
  for (int i = 0; i < ops; ++i) at::ones({1});
}

class Log : public testing::Test {
 protected:
  void SetUp() override {
    static Lines lines;
    watching_.emplace(quiet(ScanMode::EveryOp));
    unwinder_ = set_frame_source(&lines);
    Lines::line = 0;
    start = next_tick();
  }
  void TearDown() override {
    watching_.reset();
    set_frame_source(unwinder_);
  }

  std::uint64_t start = 0;

 private:
  std::optional<DetectAnomaly> watching_;
  FrameSource* unwinder_ = nullptr;
};

TEST_F(Log, HasEveryOperandWithAllItsSizes) {
  const std::vector<std::int64_t> sizes{1, 2, 1, 2, 1, 2, 3};
  const at::Tensor joined = at::cat(std::vector(5000, at::ones(sizes)));
  std::vector<std::int64_t> counts;
  read_forward_ops(start, [&](const OpRecord& op, StorageIdentities&) {
    counts.push_back(std::ranges::distance(op.operands()));
    for (const TensorRecord& operand : op.operands()) EXPECT_EQ(operand.sizes(), sizes);
  });
  EXPECT_EQ(counts, (std::vector<std::int64_t>{0, 5000}));
}

TEST_F(Log, StaysShortAndStillKnowsWhatLives) {
  Lines::line = 1;
  const at::Tensor old = at::ones({2}).exp();
  Lines::line = 2;
  churn(20000);
  std::size_t bytes = 0;
  const ThreadLocked<ThreadLog>::Own log;
  for (const auto& chunk : log.peek().chunks()) bytes += chunk->capacity();
  EXPECT_LE(bytes, std::size_t{1} << 20);
  Graph graph;
  const Ancestry ancestry = ancestry_of(graph.read_of(seen_now(old)));
  ASSERT_EQ(ancestry.values.size(), 2U);
  EXPECT_TRUE(ancestry.is_complete && ancestry.values[0]->is(Family::Exp));
  EXPECT_EQ(line_of(ancestry.values[1]), 1);
}

TEST_F(Log, GivesAStorageNothingOfTheDeadOneAtItsAddress) {
  churn(200);
  std::vector<at::Tensor> unseen;
  for (int i = 0; i < 200; ++i) unseen.push_back(at::empty({1}));
  Graph graph;
  for (const at::Tensor& each : unseen) EXPECT_EQ(graph.read_of(seen_now(each)).latest, nullptr);
}

TEST_F(Log, JoinsTheOpsOfAllThreads) {
  at::Tensor made;
  std::thread([&] {
    Lines::line = 3;
    made = at::ones({2, 7}, at::kDouble);
  }).join();
  const at::Tensor used = made.tanh().view({14});
  Graph graph;
  const auto end = follow_form(graph.read_of(seen_now(used)), {.property = Property::Dtype});
  EXPECT_EQ(line_of(end.value().value), 3);
}

TEST_F(Log, TellsTheWriterOfATensorAsItWasSeen) {
  Lines::line = 1;
  const at::Tensor values = at::ones({2}) * 2;
  const SeenTensor before = seen_now(values);
  Lines::line = 2;
  values.add_(1);
  Graph graph;
  EXPECT_EQ(line_of(writer_of(graph.read_of(before))), 1);
  EXPECT_EQ(line_of(writer_of(graph.read_of(seen_now(values)))), 2);
  EXPECT_EQ(line_of(root_of(graph.read_of(seen_now(values)))), 1);
}

TEST_F(Log, RanksTheNearestCutOfEachPath) {
  const at::Tensor weight = at::ones({2}).requires_grad_();
  Lines::line = 1;
  const at::Tensor mask = weight.exp().gt(0);
  Lines::line = 2;
  const at::Tensor older = weight.exp().detach();
  Lines::line = 3;
  const at::Tensor nearer = (older * weight).detach();
  const at::Tensor loss = mask * nearer;
  Graph graph;
  const std::vector<Cut> cuts = nearest_cuts(graph, *graph.value_of(loss, {}));
  ASSERT_EQ(cuts.size(), 2U);
  EXPECT_TRUE(cuts[0].kind == CutKind::Detach && cuts[1].kind == CutKind::Discrete);
  EXPECT_EQ(std::pair(line_of(cuts[0].place), line_of(cuts[1].place)), std::pair(3, 1));
}

TEST_F(Log, DoesNotGiveAnOpTheStackOfAnEarlierLinesNode) {
  const at::Tensor hidden = at::ones({2}).requires_grad_().exp();
  Lines::line = 1;
  const at::Tensor unlogged = hidden.as_strided({1}, {1});
  Lines::line = 2;
  const at::Tensor mask = hidden.gt(0);
  Graph graph;
  EXPECT_EQ(line_of(writer_of(graph.read_of(seen_now(mask)))), 2);
}

TEST(Arguments, ComeBackAsTheyWereGiven) {
  const std::vector<c10::IValue> given{-3,
                                       0.5,
                                       true,
                                       c10::IValue(),
                                       "tanh",
                                       std::vector<std::int64_t>{4, 5},
                                       c10::List<bool>({true, false}),
                                       c10::List<double>({0.25})};
  Arguments arguments;
  for (std::size_t i = 0; i < given.size(); ++i) arguments.add(i, given[i]);
  arguments.add(given.size(), c10::Scalar(c10::complex<double>(0, 1)));
  EXPECT_EQ(boxed_arguments(arguments.records, given.size()), given);
  ASSERT_EQ(arguments.others.size(), 1U);
  EXPECT_EQ(arguments.others[0].first, given.size());
}

class Budget : public testing::WithParamInterface<ScanMode>, public Log {
 protected:
  // Three ops have nodes, one of them writes what a node has saved, and two have none.
  static void run_five_ops(const at::Tensor& weight, const at::Tensor& data) {
    weight.exp().mul_(data).sum();
    data.tanh().view({1, 2});
  }

  // The first steps of a process have each op scanned.
  static void warm_up(const at::Tensor& weight, const at::Tensor& data) {
    for (int step = 0; step < 4; ++step) {
      for (int i = 0; i < 400; ++i) run_five_ops(weight, data);
      weight.sum().backward();
    }
  }
};

TEST_P(Budget, AnOpWalksTheStackAtMostOnce) {
  const DetectAnomaly watching(quiet(GetParam()));
  const at::Tensor data = at::ones({2});
  const at::Tensor weight = at::ones({2}).requires_grad_();
  warm_up(weight, data);
  const at::Tensor keeps_accumulator = weight.exp();
  Lines::walks = 0;
  run_five_ops(weight, data);
  EXPECT_EQ(Lines::walks, 5);
}

TEST_P(Budget, AnOpTakesNoLockThatThreadsShare) {
  const DetectAnomaly watching(quiet(GetParam()));
  const at::Tensor data = at::ones({2});
  const at::Tensor weight = at::ones({2}).requires_grad_();
  warm_up(weight, data);
  const std::int64_t before = shared_locks_taken();
  ASSERT_GT(before, 0);
  for (int i = 0; i < 400; ++i) run_five_ops(weight, data);
  // The log takes one now and then as it grows, but 2,000 ops leave no room for one each.
  EXPECT_LE(shared_locks_taken() - before, 100);
}

#ifndef __SANITIZE_ADDRESS__
TEST_P(Budget, AnOpAllocatesNothing) {
  const at::Tensor data = at::ones({2});
  const at::Tensor weight = at::ones({2}).requires_grad_();
  const auto count = [&] {
    warm_up(weight, data);
    const std::int64_t before = allocations;
    for (int i = 0; i < 400; ++i) run_five_ops(weight, data);
    return allocations - before;
  };
  const DetectAnomaly watching(quiet(GetParam()));
  const std::int64_t watched = count();
  const DetectAnomaly only_nodes({.check_nan = false});
  // A list may grow now and then, but 2,000 ops leave no room for one allocation each.
  EXPECT_LE(watched, count() + 20);
}
#endif

INSTANTIATE_TEST_SUITE_P(BothWays, Budget,
                         testing::Values(ScanMode::EveryOp, ScanMode::AtBackward));

}  // namespace
}  // namespace torchblame::detail
