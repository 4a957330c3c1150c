#include "exceptions/report/frames.h"

#include <algorithm>
#include <ranges>

#include "exceptions/report/text.h"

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

// The framework's Python is also the standard library's and our own.
bool is_torchs(const StackFrame& frame) {
  const bool is_python = frame.file.ends_with(".py") || frame.file.starts_with('<');
  return !is_python || contains(frame.file, "/torch/");
}

Frames up_to(Frames stack, const StackFrame* last) {
  return stack.first(static_cast<std::size_t>(last - stack.data()) + 1);
}

}  // namespace

Role role_in_torch(std::string_view file, std::string_view function) {
  if (function == "_engine_run_backward") return Role::BackwardEntry;
  if (function.starts_with("Optimizer.profile_hook_step.")) return Role::OptimizerStep;
  return file == "utils/checkpoint.py" ? Role::Checkpoint : Role::Plain;
}

bool has_blamable_frame(Frames stack) {
  return std::ranges::any_of(stack, is_blamable);
}

bool has_role(Frames stack, Role role) {
  return std::ranges::find(stack, role, &StackFrame::role) != stack.end();
}

bool is_loaders_own(Frames stack) {
  for (const StackFrame& frame : stack | std::views::reverse) {
    if (frame.owner != Owner::Framework) break;
    if (frame.file.ends_with("/torch/utils/data/_utils/fetch.py")) return true;
  }
  return false;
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
    } else if (is_torchs(frame)) {
      ++blame.hidden_frames;
    }
  }
}

std::optional<Place> own_line_behind(Frames stack) {
  const auto* own = innermost(stack, [](const auto& frame) { return frame.owner == Owner::User; });
  if (own == nullptr || own == innermost(stack, is_blamable)) return std::nullopt;
  return place_of(up_to(stack, own));
}

std::string package_at(Frames stack) {
  const auto* frame = innermost(stack, is_blamable);
  const auto path = frame == nullptr ? std::nullopt : path_in_package(frame->file);
  return path ? std::string(path->substr(0, path->find_first_of("/."))) : "";
}

Called called_at(Frames stack) {
  const auto* frame = innermost(stack, is_blamable);
  if (frame == nullptr) return {};
  Called called{.function = frame->callee.value_or(""), .has_changed = frame->has_changed};
  if (own_line_behind(stack)) called.library = package_at(stack);
  return called;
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
