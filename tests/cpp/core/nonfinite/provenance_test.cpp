#include "anomaly/nonfinite/provenance.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <thread>

namespace torchblame::detail {
namespace {

const StorageTraits kImmortal{[](const void*) { return std::size_t{0}; }, [](const void*) {},
                              [](const void*) { return true; }};

struct BlindProbe final : Probe {
  Context context() override { return {.backward_calls = 5}; }
  std::optional<std::vector<Kinds>> witness(NonFinite /*kind*/) override { return std::nullopt; }
  OpFacts facts(bool /*thorough*/) override { return {}; }
  TensorFacts input_facts(std::size_t /*input*/, bool /*thorough*/) override {
    return {.shape = {4}};
  }
  OriginPtr maker_of(std::size_t /*input*/, NonFinite /*kind*/) override { return nullptr; }
  std::shared_ptr<const WeakView> written_parameter() override { return nullptr; }
};

Input tensor(Kinds kinds) {
  static std::array<char, 100000> storages;
  static std::atomic<std::size_t> next{0};
  return {{&storages.at(next++), &kImmortal, 0, 16}, kinds};
}

// Each stands for one line of a program.
const OpInfo& line(const char* op) {
  static auto* const ops = new std::deque<OpInfo>();
  return ops->emplace_back(describe_op(std::string("aten::") + op, {}, false));
}

Input run(const OpInfo& op, const std::vector<Input>& inputs, Kinds result, Kinds literals = 0) {
  BlindProbe probe;
  const Input output = tensor(result);
  attribute({&op, inputs, {output.region, result}, literals}, probe);
  return output;
}

const Origin& blamed(const Input& value) {
  return marks_in(value.region).best()->blamed();
}

TEST(Provenance, ANanFromAComputedInfIsBlamedOnThatInf) {
  const OpInfo& exp = line("exp");
  const Input overflow = run(exp, {tensor(0)}, kPosInf);
  const Input negated = run(line("neg"), {overflow}, kNegInf);
  EXPECT_EQ(blamed(run(line("div"), {negated, negated}, kNaN)).op, &exp);
}

TEST(Provenance, ANanFromAMaskIsBlamedOnItsMaker) {
  const OpInfo& fill = line("masked_fill");
  const OpInfo& softmax = line("_softmax");
  const Origin& origin = blamed(run(softmax, {run(fill, {tensor(0)}, kNegInf, kNegInf)}, kNaN));
  EXPECT_EQ(origin.op, &softmax);
  EXPECT_EQ(origin.cause->op, &fill);
}

TEST(Provenance, ANewLineOutranksARoutineOneAndThenTheEarliestWins) {
  const OpInfo& mask = line("log");
  const OpInfo& overflow = line("mm");
  const OpInfo& add = line("add");
  const auto step = [&] {
    const Input first = run(mask, {tensor(0)}, kNegInf);
    return run(add, {run(overflow, {tensor(0)}, kNegInf), first}, kNegInf);
  };
  EXPECT_EQ(blamed(step()).op, &mask);
  end_step(false);
  run(mask, {tensor(0)}, kNegInf);
  end_step(true);
  EXPECT_EQ(blamed(step()).op, &overflow);
}

TEST(Provenance, AnInfFromOutsideIsBadDataUnlessHealthyStepsHadIt) {
  const OpInfo& add = line("add");
  const OpInfo& mul = line("mul");
  const auto poison = [&] { return run(mul, {run(add, {tensor(kPosInf)}, kPosInf)}, kNaN); };
  EXPECT_EQ(blamed(poison()).how, HowBorn::Outside);
  end_step(false);
  for (int step = 0; step < 2; ++step) {
    run(add, {tensor(kPosInf)}, kPosInf);
    end_step(true);
  }
  EXPECT_EQ(blamed(poison()).op, &mul);
}

TEST(Provenance, ACleanViewOfAMarkedStoragePassesNothingOn) {
  Input view = run(line("log"), {tensor(0)}, kNaN);
  view.kinds = 0;
  const OpInfo& sqrt = line("sqrt");
  EXPECT_EQ(blamed(run(sqrt, {view}, kNaN)).op, &sqrt);
}

TEST(Provenance, PartsOfOneStorageKeepTheirOwnOrigins) {
  BlindProbe probe;
  const OpInfo& early = line("log_");
  const OpInfo& late = line("sqrt_");
  Region front = tensor(0).region;
  Region back = front;
  front.end = back.begin = 8;
  attribute({&early, {}, {front, kNaN, true}}, probe);
  attribute({&late, {}, {back, kNaN, true}}, probe);
  EXPECT_EQ(marks_in(back)[kNaN]->op, &late);
  attribute({&late, {}, {front, 0, true}}, probe);
  EXPECT_EQ(marks_in(front).kinds(), 0);
  EXPECT_EQ(marks_in(back).kinds(), kNaN);
}

TEST(Provenance, ThreadsAndForksShareTheLedger) {
  const OpInfo& log = line("log");
  const OpInfo& mul = line("mul");
  const Input shared = run(log, {tensor(0)}, kNegInf);
  const auto work = [&] {
    return blamed(run(mul, {shared}, kNaN)).op == &log &&
           blamed(run(mul, {run(log, {tensor(0)}, kNegInf)}, kNaN)).op == &log;
  };
  ASSERT_TRUE(work());
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&] {
      for (int i = 0; i < 2000; ++i) ASSERT_TRUE(work());
    });
  }
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)  // Their allocators may hang.
  for (int i = 0; i < 25; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      _exit(work() ? 0 : 1);
    }
    int status = 1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
#endif
}

}  // namespace
}  // namespace torchblame::detail
