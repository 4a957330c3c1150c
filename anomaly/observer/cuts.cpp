#include "anomaly/observer/cuts.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include <array>
#include <limits>
#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/base/blocks.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/base/tag_table.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

// Ids count up from 1, and wrap before they reach these two.
using CutId = std::uint32_t;
constexpr CutId kInGraph = std::numeric_limits<CutId>::max();
constexpr CutId kReturned = kInGraph - 1;  // Made from numbers, after a value had left the graph.
constexpr std::size_t kMaxCuts = 1024;
constexpr std::size_t kMaxItems = 8;

struct Tag {
  CutId first = 0;
  CutId second = 0;
};

class Cuts {
 public:
  void track(const Call& call) {
    if (call.op.special == Special::None || call.op.special == Special::Transfer) [[likely]] {
      tag_results(call, tag_of_results(call));
    } else {
      track_special(call);
    }
  }

  void end_backward(std::span<const at::Tensor> results, const Trace& call) {
    ++backward_calls_;
    last_exit_ = 0;
    for (const at::Tensor& result : results) {
      if (!result.defined()) continue;
      storages_.set(storage_of(result),
                    {intern({CutKind::Gradient, nullptr, call, current_step()})});
    }
  }

  std::vector<Cut> of(const at::Tensor& tensor) const {
    std::vector<Cut> cuts;
    const Tag tag = lookup(tensor);
    if (tag.first == kInGraph) return {Cut{.kind = CutKind::Data}};
    for (const CutId id : {tag.first, tag.second}) {
      if (const Cut* cut = find(id == kReturned && cuts.empty() ? exit_before_return_ : id))
        cuts.emplace_back(*cut).is_guess = id == kReturned;
    }
    return cuts;
  }

 private:
  const Cut* find(CutId id) const {
    if (id % kMaxCuts >= ring_.size()) return nullptr;
    const auto& [known, cut] = ring_[id % kMaxCuts];
    return id != 0 && known == id ? &cut : nullptr;
  }

  CutId intern(Cut cut) {
    CutId& id = by_trace_[(cut.trace.hash() >> 32) % kMaxCuts];
    const Cut* known = find(id);
    if (known == nullptr || known->trace != cut.trace || known->kind != cut.kind) {
      id = last_id_ = (last_id_ % (kReturned - 1)) + 1;
    }
    if (id % kMaxCuts >= ring_.size()) ring_.resize((id % kMaxCuts) + 1);
    ring_[id % kMaxCuts] = {id, std::move(cut)};
    return id;
  }

  [[gnu::noinline, gnu::flatten]] CutId cut_here(CutKind kind, const Call& call) {
    if (torch::autograd::get_current_graph_task_id() != -1) return 0;  // An engine thread.
    Cut cut{kind, &call.op, Trace::capture(), current_step(), {}};
    for (const Operand& operand : call.operands) {
      if (!cut.source) cut.source = trace_of_node_behind(*operand.tensor);
    }
    return intern(std::move(cut));
  }

  // A value whose graph a backward pass has freed is only being logged.
  CutId exit_here(CutKind kind, const Call& call) {
    const CutId id = cut_here(kind, call);
    const NodeTrace* node = node_behind(*call.operands[0].tensor);
    if (node == nullptr || !node->freed.load(std::memory_order_relaxed)) last_exit_ = id;
    return id;
  }

  // `detach` shares its storage with a tensor that still has a graph, so it is also tagged itself.
  Tag lookup(const at::Tensor& tensor) const {
    const c10::StorageImpl* storage = storage_of(tensor);
    // No op makes a wrapped number, so a tag at its address is a dead storage's.
    if (storage == nullptr || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return {};
    const Tag shared = storages_.get(storage);
    // A backward pass has put its gradients at the addresses of the graph that it freed.
    if (shared.first == 0 || (shared.first == kInGraph && shared.second != backward_calls_))
      return {};
    const auto [own_storage, own] = detached_.get(base_of(tensor).unsafeGetTensorImpl());
    return own_storage == storage ? Tag{own} : shared;
  }

  // Targets are made under no_grad on purpose, and masks are seldom to blame.
  int suspicion(CutId id) const {
    const Cut* cut = find(id);
    if (cut == nullptr) return id == kReturned ? 2 : 0;
    if (cut->kind == CutKind::Discrete) return 1;
    return cut->kind == CutKind::NoGrad ? 3 : 4;
  }

  // Among equals the first operand wins, as that is the prediction more often than not.
  void merge(Tag& tag, CutId id, bool is_target) const {
    if (id == 0 || id == tag.first || id == tag.second) return;
    if (tag.first == 0 || (!is_target && suspicion(id) > suspicion(tag.first))) {
      std::swap(tag.first, id);
    }
    if (tag.second == 0) tag.second = id;
  }

  Tag tag_of_results(const Call& call) {
    bool has_graph = false;
    for (const Operand& operand : call.operands) {
      if (!operand.tensor->requires_grad()) continue;
      if (operand.access != Access::Read) return {};  // The target keeps its graph.
      has_graph = true;
    }
    if (has_graph) {
      if (!c10::GradMode::is_enabled()) return {cut_here(CutKind::NoGrad, call)};
      if (call.results.empty() || encoding_of(call.results[0].tensor->scalar_type()) != nullptr) {
        return {kInGraph, backward_calls_};
      }
      return {cut_here(CutKind::Discrete, call)};
    }
    return inherited_tag(call);
  }

  [[gnu::noinline, gnu::flatten]] Tag inherited_tag(const Call& call) {
    Tag tag;
    for (const Operand& operand : call.operands) {
      if (operand.access == Access::Overwrite) continue;
      Tag inherited = lookup(*operand.tensor);
      if (inherited.first == kInGraph) inherited = {cut_here(CutKind::Data, call)};
      if (inherited.first == 0) continue;
      const bool is_target =
          tag.first != 0 && inherited.first != tag.first && call.name_of(operand) == "target";
      merge(tag, inherited.first, is_target);
      merge(tag, inherited.second, true);
    }
    return tag;
  }

  void tag_results(const Call& call, Tag tag) {
    for (const Operand& result : call.results) {
      // A dead tensor and its storage often leave both their addresses to the next.
      if (result.access != Access::Update) detached_.clear(result.tensor->unsafeGetTensorImpl());
      if (tag.first != 0) {
        storages_.set(storage_of(*result.tensor), tag);
      } else if (result.access != Access::Update) {
        storages_.clear(storage_of(*result.tensor));
      }
    }
  }

  [[gnu::noinline]] void track_special(const Call& call) {
    if (call.operands.empty()) return;
    const at::Tensor& input = *call.operands[0].tensor;
    if (call.op.special == Special::Detach) {
      if (!input.requires_grad() || call.results.empty()) return;
      const CutId id = exit_here(CutKind::Detach, call);
      tag_results(call, {id});
      detached_.set(call.results[0].tensor->unsafeGetTensorImpl(), {storage_of(input), id});
    } else if (call.op.special == Special::Item) {
      // A number has no address. It is known again by its value, if it becomes a tensor.
      const auto value = input.requires_grad() ? first_value(input) : std::nullopt;
      if (value) items_[next_item_++ % kMaxItems] = {*value, exit_here(CutKind::Item, call)};
    } else if (call.op.special == Special::Lift) {
      const auto value = first_value(input);
      const auto* item = std::ranges::find_if(items_, [&](const auto& each) {
        return value == each.first && each.first != std::trunc(each.first);
      });
      exit_before_return_ = last_exit_;
      // A whole number, such as a loss of 0, was most likely written as one.
      const bool is_whole_number = value && input.numel() == 1 && *value == std::trunc(*value);
      const CutId unmatched = last_exit_ == 0 || is_whole_number ? 0 : kReturned;
      tag_results(call, {item == items_.end() ? unmatched : item->second});
    } else {
      tag_results(call, tag_of_results(call));
    }
  }

  static std::optional<double> first_value(const at::Tensor& tensor) {
    const auto memory = memory_of(tensor);
    return memory && memory->on_cpu() ? std::optional(element_at(*memory, 0)) : std::nullopt;
  }

  TagTable<Tag, 11> storages_;
  TagTable<std::pair<const void*, CutId>, 8> detached_;
  std::vector<std::pair<CutId, Cut>> ring_;  // It grows to `kMaxCuts`, as most threads have few.
  std::array<CutId, kMaxCuts> by_trace_{};
  std::array<std::pair<double, CutId>, kMaxItems> items_{};
  std::size_t next_item_ = 0;
  CutId last_id_ = 0;
  CutId backward_calls_ = 0;
  CutId last_exit_ = 0;  // The latest `detach` or `item` since the last backward pass.
  CutId exit_before_return_ = 0;
};

}  // namespace

[[gnu::hot, gnu::noinline, gnu::flatten]] void track_cuts(const Call& call) {
  per_thread<Cuts>().track(call);
}

void note_gradients(std::span<const at::Tensor> results, const Trace& call) {
  per_thread<Cuts>().end_backward(results, call);
}

std::vector<Cut> cuts_of(const at::Tensor& tensor) {
  return per_thread<Cuts>().of(tensor);
}

}  // namespace torchblame::detail
