#include "exceptions/wording/memory_text.h"

#include <fmt/format.h>

#include <array>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

std::string holder_name(const Holder& holder) {
  const std::string name = holder.name.empty() ? "an object with no name" : holder.name;
  return holder.alike == 0 ? name : fmt::format("{}, with {} like it,", name, holder.alike);
}

// Completes "losses holds ...".
std::string contents_of(const Holder& holder) {
  if (holder.kind == HolderKind::Chain)
    return fmt::format("a graph that has used one weight {} times", holder.weight_uses);
  if (holder.kind == HolderKind::Tensor && holder.tensors == 1)
    return "one tensor of shape " + list_text(holder.shape);
  if (holder.tensors == 0) return counted(holder.arrays, "array");
  const bool has_graphs = 10 * holder.graph_bytes > holder.bytes;
  if (has_graphs) return counted(holder.tensors, "tensor") + " and their graphs";
  return counted(holder.tensors, "tensor") +
         (holder.arrays > 0 ? " and " + counted(holder.arrays, "array") : "");
}

std::string line_text(const Holder& holder) {
  const std::string_view file = holder.file;
  return fmt::format("{}:{}", path_in_package(file).value_or(file.substr(file.rfind('/') + 1)),
                     holder.line);
}

std::string activations_text(const Holder& holder) {
  std::string text = "activations";
  if (!holder.name.empty()) text += " of " + module_text(holder.name);
  if (!holder.name.empty() && holder.alike > 0)
    text += " and " + counted(holder.alike, "other module");
  return holder.line == 0 ? text : text + ", saved at " + line_text(holder);
}

std::string row_text(const Holder& holder) {
  static constexpr std::array kModelParts{"parameters", "gradients", "optimizer state", "buffers"};
  if (holder.is_model()) return kModelParts.at(static_cast<std::size_t>(holder.kind));
  if (holder.kind == HolderKind::Activations) return activations_text(holder);
  if (holder.kind == HolderKind::Freed)
    return fmt::format("{} that {} been freed since the failure{}",
                       counted(holder.tensors, "tensor"), holder.tensors == 1 ? "has" : "have",
                       holder.line == 0 ? "" : ", mostly from " + line_text(holder));
  return fmt::format("{} holds {}", holder_name(holder), contents_of(holder));
}

void add_row(Draft& draft, std::int64_t bytes, std::string_view what) {
  if (bytes > 0) draft.notes.push_back(fmt::format("{:>10}  {}", size_text(bytes), what));
}

void word_table(Draft& draft, const MemoryFacts& facts) {
  const Shortage& shortage = facts.shortage;
  if (facts.found == 0 && !shortage.in_use()) return;
  draft.notes.push_back(
      shortage.has_failed ? fmt::format("Where the memory of {} is:",
                                        shortage.device == "cpu" ? "the process" : shortage.device)
                          : fmt::format("Where the memory was when the process had {}:",
                                        size_text(shortage.resident.value_or(0))));
  std::int64_t listed = 0;
  for (const Holder& holder : facts.holders) {
    add_row(draft, holder.bytes, row_text(holder));
    listed += holder.bytes;
  }
  add_row(draft, facts.found - listed, "smaller holders");
  const std::int64_t unfound = shortage.in_use().value_or(0) - facts.found;
  const auto& device = shortage.on_device;
  if (!device) {
    add_row(draft, unfound,
            "not accounted for, which includes Python's own objects and the libraries");
    return;
  }
  // torch's message rounds its figures.
  if (unfound > device->allocated / 100)
    add_row(draft, unfound,
            "not accounted for: torch has allocated it, and no tensor was found for it");
  add_row(draft, device->cached, "reserved by torch's allocator, and unused");
  const std::int64_t others =
      device->of_process ? device->capacity - device->free - *device->of_process : 0;
  add_row(draft, device->outside_torch() - std::max<std::int64_t>(others, 0),
          device->of_process ? "in this process, outside torch's allocator"
                             : "outside torch's allocator, in this process or in others");
  add_row(draft, others, "outside this process");
  draft.notes.push_back(
      fmt::format("{:>10}  free, of {}", size_text(device->free), size_text(device->capacity)));
  if (device->allowed)
    add_row(draft, *device->allowed, "is the limit that has been set for torch's allocator");
}

void word_container(Draft& draft, const Holder& holder, MemoryLine line) {
  if (line == MemoryLine::Cache) {
    draft.help.emplace_back("give the cache a small maxsize, or cache only what is small");
  } else if (2 * holder.graph_bytes > holder.bytes) {
    draft.help.emplace_back(
        "store .item() or .detach() unless backward() is still to come; in evaluation, use "
        "torch.no_grad()");
  } else if (!holder.has_small_views()) {
    draft.help.emplace_back(
        "reduce each entry to what you need before you store it, or clear the container as you go");
  }
}

void word_named_holder(Draft& draft, const MemoryFacts& facts, const Holder& holder) {
  draft.message += fmt::format(": {} holds {}, {}", holder_name(holder), contents_of(holder),
                               size_text(holder.bytes));
  if (facts.line == MemoryLine::Replacer) {
    draft.help.emplace_back(
        "del it or set it to None once it has been used, or keep only the part that you need");
    return;
  }
  if (holder.has_small_views()) {
    const bool is_one = holder.tensors + holder.arrays == 1;
    draft.facts.push_back(
        fmt::format("{} only {} of the {} that {} alive",
                    is_one ? "it is a view, which shows" : "they are views, which show",
                    size_text(holder.shown_bytes), size_text(holder.bytes - holder.graph_bytes),
                    is_one ? "it keeps" : "they keep"));
    draft.help.emplace_back(
        holder.tensors > 0 ? "keep a clone() of the part, as a view keeps the whole tensor alive"
                           : "keep a copy() of the part, as a view keeps the whole array alive");
  }
  if (facts.cause == MemoryCause::Container) return word_container(draft, holder, facts.line);
  if (facts.cause == MemoryCause::Chain) {
    draft.help.emplace_back(
        "detach() it between steps, or add .item() if it is only a total; in evaluation, use "
        "torch.no_grad()");
  } else if (!holder.has_small_views()) {
    draft.help.emplace_back(
        "compute or load it in chunks, or free it with del once it has been used");
  }
}

void word_freed(Draft& draft, const Holder& holder) {
  draft.message += fmt::format(": {} were in {}, which have been freed since",
                               size_text(holder.bytes), counted(holder.tensors, "tensor"));
  draft.help.emplace_back(
      2 * holder.graph_bytes > holder.bytes
          ? "they were made with gradients on; in evaluation, use torch.no_grad(), and otherwise "
            "compute fewer at a time"
          : "compute fewer at a time, or reduce each to what you need before you make the next");
}

void word_cause(Draft& draft, const MemoryFacts& facts) {
  const Shortage& shortage = facts.shortage;
  switch (facts.cause) {
    case MemoryCause::Container:
    case MemoryCause::Chain:
    case MemoryCause::GiantTensor:
      return word_named_holder(draft, facts, facts.holders.at(facts.culprit.value()));
    case MemoryCause::Freed:
      return word_freed(draft, facts.holders.at(facts.culprit.value()));
    case MemoryCause::GiantRequest:
      draft.message +=
          fmt::format(": one result would take {}", size_text(shortage.request.value()));
      draft.help.emplace_back(
          "compute it in chunks, or check whether broadcasting makes it larger than you meant");
      return;
    case MemoryCause::Activations:
      draft.message +=
          fmt::format(": the graph has saved {} of activations", size_text(facts.activations));
      draft.help.emplace_back(
          "use smaller batches or shorter inputs, or torch.utils.checkpoint; in evaluation, use "
          "torch.no_grad()");
      return;
    case MemoryCause::Model:
      draft.message += fmt::format(": the weights and their state take {}", size_text(facts.model));
      draft.help.emplace_back(
          "train fewer weights, use a narrower dtype or an optimizer with less state, or shard "
          "them");
      return;
    case MemoryCause::Fragmentation:
      draft.message +=
          fmt::format(": torch holds {} that is unused, and could not use it for this request",
                      size_text(shortage.on_device.value().cached));
      draft.help.emplace_back(
          "against fragmentation, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True");
      return;
    case MemoryCause::OutsideTorch:
      draft.message += fmt::format(": {} are in use outside torch's allocator",
                                   size_text(shortage.on_device.value().outside_torch()));
      draft.help.emplace_back("see with nvidia-smi which processes use this GPU");
      return;
    case MemoryCause::Unknown:
      draft.message += ", and no holder was found that explains it";
  }
}

std::string blamed_label(const MemoryFacts& facts) {
  switch (facts.line) {
    case MemoryLine::Filler:
      return "it is filled on this line";
    case MemoryLine::Cache:
      return "this keeps the results";
    case MemoryLine::Replacer:
      return "the earlier result is still held while this line computes the next";
    case MemoryLine::Gatherer:
      return "this comprehension was gathering its results";
    case MemoryLine::Maker:
      if (facts.cause == MemoryCause::Freed) return "this line has made most of them";
      if (facts.cause == MemoryCause::Chain) return "this adds to the graph each time";
      return facts.cause == MemoryCause::Container ? "its tensors are made here"
                                                   : "it was made here";
    case MemoryLine::Saver:
      return fmt::format("this line has saved most, {}",
                         size_text(facts.holders.at(facts.culprit.value()).bytes));
    case MemoryLine::Request:
      break;
  }
  return facts.shortage.has_failed ? request_label(facts.shortage) : "";
}

}  // namespace

std::string request_label(const Shortage& shortage) {
  const char* where = shortage.in_backward ? "in the backward pass of this line" : "here";
  return shortage.request
             ? fmt::format("the request for {} failed {}", size_text(*shortage.request), where)
             : fmt::format("memory ran out {}", where);
}

void word_holders(Draft& draft, const MemoryFacts& facts) {
  word_cause(draft, facts);
  draft.label = blamed_label(facts);
  word_table(draft, facts);
  if (facts.cut_off_after || facts.has_run_out_itself) {
    draft.notes.push_back(fmt::format(
        "The search for holders was cut off {}, so the table may lack the largest.",
        facts.cut_off_after ? fmt::format("after {} s", number_text(*facts.cut_off_after))
                            : "for lack of memory"));
  }
}

void word_out_of_memory(Draft& draft, const Diagnosis& diagnosis) {
  const MemoryFacts& facts = diagnosis.evidence.memory.value();
  const Shortage& shortage = facts.shortage;
  draft.message = shortage.has_failed ? "out of memory" : "memory is running out";
  word_holders(draft, facts);
  draft.message += position_text(diagnosis.blame);
  if (shortage.limit && shortage.left)
    draft.notes.push_back(fmt::format("The process is still growing, and {} are left of {}.",
                                      size_text(*shortage.left), size_text(*shortage.limit)));
}

}  // namespace torchblame::detail
