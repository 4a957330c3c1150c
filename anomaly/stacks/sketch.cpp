#include "anomaly/stacks/sketch.h"

#include <array>
#include <ranges>
#include <utility>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

struct RawStack {
  explicit RawStack(const Trace& stack) {
    for (const TraceNode* node = stack.node(); node != nullptr && count < kMaxFrames;
         node = node->parent) {
      if (node->source == nullptr) continue;
      source = node->source;
      buffer[count++] = node->frame.raw;
    }
  }
  std::span<const RawFrame> frames() const { return std::span(buffer).first(count); }

  std::array<RawFrame, kMaxFrames> buffer{};
  std::size_t count = 0;
  FrameSource* source = nullptr;
};

const void* record_frames(FrameSource& source, std::span<const RawFrame> frames,
                          RecordedStack& into) {
  into.frames.clear();
  into.has_module = false;
  std::uint16_t left_out = 0;
  for (std::size_t i = 0; i < frames.size() && !into.frames.is_full(); ++i) {
    RecordedFrame frame{};
    if (!source.sketch(frames, i, frame)) continue;
    if (frame.owner == Owner::Framework && frame.role == Role::Plain) {
      left_out += contains(frame.file.view(), "/torch/") ? 1 : 0;
      continue;
    }
    frame.torch_frames_inside = std::exchange(left_out, 0);
    into.frames.push_back(frame);
  }
  const auto call = std::ranges::find_if(frames, &RawFrame::module);
  return call == frames.end() ? nullptr : call->module;
}

}  // namespace

const void* record_stack(const Trace& stack, RecordedStack& into) {
  const RawStack raw(stack);
  if (raw.source != nullptr) record_frames(*raw.source, raw.frames(), into);
  return stack.living_module();
}

const void* record_running_stack(RecordedStack& into) {
  FrameSource* source = current_frame_source();
  if (source == nullptr) return nullptr;
  std::array<RawFrame, kMaxFrames> frames{};
  return record_frames(*source, std::span(frames).first(source->walk(frames, false).value_or(0)),
                       into);
}

Sketch sketch_of(FrameSource& source, std::span<const RawFrame> frames) {
  Sketch sketch;
  for (std::size_t i = frames.size(); i-- > 0;) {
    RecordedFrame frame{};
    if (source.sketch(frames, i, frame) && frame.owner != Owner::Framework) sketch.push_back(frame);
  }
  return sketch;
}

Sketch sketch_of(const Trace& stack) {
  const RawStack raw(stack);
  return raw.source == nullptr ? Sketch() : sketch_of(*raw.source, raw.frames());
}

std::string sketch_text(const Trace& stack) {
  const Sketch sketch = sketch_of(stack);
  std::string lines;
  for (const RecordedFrame& frame : sketch | std::views::reverse)
    lines += "  " + printable(frame.file.view()) + ":" + std::to_string(frame.line) + "\n";
  return lines;
}

}  // namespace torchblame::detail
