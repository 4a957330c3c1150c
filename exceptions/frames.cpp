#include "exceptions/frames.h"

#include <algorithm>

namespace torchblame::detail {
namespace {

template <class Predicate>
const StackFrame* innermost(Frames stack, Predicate matches) {
  const auto found = std::find_if(stack.rbegin(), stack.rend(), matches);
  return found == stack.rend() ? nullptr : &*found;
}

bool is_blamable(const StackFrame& frame) {
  return frame.owner != Owner::Framework;
}

Frames up_to(Frames stack, const StackFrame* last) {
  return stack.first(static_cast<std::size_t>(last - stack.data()) + 1);
}

}  // namespace

bool has_blamable_frame(Frames stack) {
  return std::ranges::any_of(stack, is_blamable);
}

bool has_role(Frames stack, Role role) {
  return std::ranges::find(stack, role, &StackFrame::role) != stack.end();
}

Frames inside_backward(Frames stack) {
  const auto* entry =
      innermost(stack, [](const auto& frame) { return frame.role == Role::BackwardEntry; });
  return entry == nullptr ? stack : stack.subspan(up_to(stack, entry).size());
}

Phase phase_of(Frames stack) {
  const auto* telling = innermost(stack, [](const auto& frame) {
    return frame.role == Role::OptimizerStep || frame.role == Role::Closure ||
           frame.role == Role::ModuleCall;
  });
  return telling != nullptr && telling->role == Role::OptimizerStep ? Phase::Optimizer
                                                                    : Phase::Forward;
}

Place place_of(Frames stack) {
  Place place;
  if (const auto* call = innermost(stack, [](const auto& f) { return f.module.has_value(); })) {
    place.module = call->module;
  }
  if (const auto* frame = innermost(stack, is_blamable)) {
    place.file = frame->file;
    if (frame->line > 0) place.line = frame->line;
    place.function = frame->function;
    place.source = frame->source;
    place.column = frame->column;
    place.end_column = frame->end_column;
  }
  return place;
}

void point_at(Blame& blame, Frames stack) {
  static_cast<Place&>(blame) = place_of(stack);
  blame.stack.clear();
  blame.hidden_frames = 0;
  // What launched the program, be it runpy or pytest, is not worth a mention.
  auto first = std::ranges::find(stack, Owner::User, &StackFrame::owner);
  if (first == stack.end()) first = std::ranges::find_if(stack, is_blamable);
  for (const StackFrame& frame : Frames(first, stack.end())) {
    if (is_blamable(frame)) {
      blame.stack.push_back({frame.file, frame.line, frame.function});
    } else {
      ++blame.hidden_frames;
    }
  }
}

std::optional<Place> own_line_behind(Frames stack) {
  const auto* own = innermost(stack, [](const auto& frame) { return frame.owner == Owner::User; });
  if (own == nullptr || own == innermost(stack, is_blamable)) return std::nullopt;
  return place_of(up_to(stack, own));
}

Blame blame_compiled(Blame traced, Frames live) {
  if (traced.module && traced.module->starts_with('.')) {
    const std::string outer = place_of(live).module.value_or("");
    const std::string inner = traced.module->substr(1);
    traced.module = outer + (outer.empty() || inner.empty() ? "" : ".") + inner;
  }
  return traced;
}

}  // namespace torchblame::detail
