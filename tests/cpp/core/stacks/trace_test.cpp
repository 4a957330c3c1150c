#include "anomaly/stacks/trace.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <vector>

namespace torchblame::detail {
namespace {

std::array<char, 50000> program;  // A frame's line is its offset in this.
thread_local std::vector<RawFrame> running;

class Source final : public FrameSource {
 public:
  bool would_wait() override { return true; }
  std::optional<std::size_t> walk(std::span<RawFrame, kMaxFrames> frames,
                                  bool /*may_wait*/) override {
    std::ranges::reverse_copy(running, frames.begin());
    return running.size();
  }
  void keep(std::span<const KeptFrame> frames) override { kept += std::ssize(frames); }
  void hold_modules(std::span<KeptFrame> frames) override {
    ++waits;
    for (KeptFrame& frame : frames) frame.module_witness = witness;
  }
  void drop(std::span<const KeptFrame> frames) override { kept -= std::ssize(frames); }
  Stack resolve(std::span<const KeptFrame> frames) override {
    Stack stack;
    for (const KeptFrame& frame : frames) {
      stack.push_back({.line = static_cast<int>(static_cast<const char*>(frame.raw.position) -
                                                program.data())});
    }
    return stack;
  }

  std::atomic<std::int64_t> kept{0};
  std::atomic<int> waits{0};
  const void* const* witness = nullptr;
};

Source source;

Trace capture_at(std::initializer_list<int> lines, const void* module = nullptr) {
  set_frame_source(&source);
  running.clear();
  for (const int line : lines) running.push_back({&program.at(line), &program.at(line), nullptr});
  running.back().module = module;
  Trace trace = Trace::capture();
  running.clear();
  return trace;
}

TEST(Trace, OfANodeNeverWaitsAndIsFinishedByTheNextCapture) {
  const void* module = &source;
  set_frame_source(&source);
  source.witness = &module;
  running = {{&program.at(77), &program.at(77), module}};
  const int before = source.waits;
  {
    const Trace::OfNode first = Trace::capture_for_node();
    EXPECT_TRUE(first.needs_capture && source.waits == before);
    EXPECT_EQ(Trace::capture(), first.trace);
    EXPECT_FALSE(Trace::capture_for_node().needs_capture);
    EXPECT_EQ(source.waits, before + 1);
  }
  running.clear();
  sweep_traces();
}

TEST(Trace, SharesTheFramesOfEqualPrefixes) {
  const std::size_t before = sweep_traces();
  const Trace first = capture_at({1, 2, 3});
  const Trace sibling = capture_at({1, 2, 4});
  EXPECT_EQ(first, capture_at({1, 2, 3}));
  EXPECT_NE(first, sibling);
  EXPECT_EQ(sweep_traces(), before + 4);
  EXPECT_EQ(sibling.resolve().front().line, 1);
  EXPECT_EQ(sibling.resolve().back().line, 4);
}

TEST(Trace, ReleasesTheCodeOfUnusedStacksByItself) {
  for (int line = 10; line < 40000; ++line) capture_at({1, line});
  EXPECT_LT(source.kept, 5000);
  sweep_traces();
  EXPECT_EQ(source.kept, 0);
}

TEST(Trace, DoesNotMistakeANewModuleAtAnOldAddress) {
  static const int module = 0;
  static const void* first_life = &module;
  static const void* second_life = &module;
  source.witness = &first_life;
  const Trace first = capture_at({1, 2}, &module);
  first_life = nullptr;
  note_module_death();
  source.witness = &second_life;
  EXPECT_NE(first, capture_at({1, 2}, &module));
}

TEST(Trace, SurvivesSweepsWhileThreadsCapture) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([] {
      for (int i = 0; i < 3000; ++i) {
        const Trace trace = capture_at({1, 2 + (i % 7), 10 + (i % 300)});
        if (i % 200 == 0) sweep_traces();
        ASSERT_EQ(trace.resolve().back().line, 10 + (i % 300));
      }
    });
  }
}

}  // namespace
}  // namespace torchblame::detail
