#include "anomaly/session/loader.h"

#include <unordered_map>
#include <utility>

#include "anomaly/base/per_thread.h"
#include "anomaly/explain/births.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/record/batches.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

std::vector<std::string> samples_with(NonFinite kind, const Memory& memory, const Batch& batch) {
  const Layout& layout = memory.layout;
  if (layout.sizes.empty() || std::cmp_not_equal(layout.sizes[0], batch.indices.size())) {
    return batch.all_indices();
  }
  std::vector<std::string> samples;
  Layout row = layout;
  row.sizes = layout.sizes.subspan(1);
  row.strides = layout.strides.subspan(1);
  for (const std::string& index : batch.indices) {
    if ((scan(row).kinds & kind) != 0) samples.push_back(index);
    row.data += layout.strides[0] * layout.lanes * layout.encoding->width;
  }
  return samples;
}

struct WritingLines : std::unordered_map<std::uint64_t, std::optional<Diagnosis>> {};

// A healthy dataset may write a NaN into each sample, so each line is looked up only once.
std::optional<Diagnosis> line_that_wrote(const Origin& origin) {
  constexpr std::size_t kMaxLines = 64;
  auto& lines = per_thread<WritingLines>();
  const std::uint64_t line = origin.blamed().context.live.hash();
  if (const auto known = lines.find(line); known != lines.end()) return known->second;
  if (lines.size() == kMaxLines) return std::nullopt;
  Diagnosis birth = explain_birth(origin);
  birth.evidence.birth->facts = {};
  const bool is_written = birth.evidence.birth->way == BirthWay::Literal;
  return lines[line] = is_written ? std::optional(std::move(birth)) : std::nullopt;
}

}  // namespace

std::vector<BatchFlaw> examine_batch(std::span<const at::Tensor> tensors, const Batch& batch,
                                     bool in_worker) {
  std::vector<BatchFlaw> flaws;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto memory = memory_of(tensors[i]);
    if (!memory || !memory->on_cpu() || !memory->is_floating()) continue;
    const Kinds kinds = scan_memory(*memory).kinds;
    if (kinds != 0) update_marks(tensors[i]);
    const Origins marked = marks_in(memory->region);
    for (const NonFinite kind : kEachKind) {
      if ((kinds & kind) == 0) continue;
      const OriginPtr& origin = marked[kind];
      BatchFlaw flaw{i,
                     kind,
                     origin ? origin->blamed().how : HowBorn::Outside,
                     origin && origin->blamed().looks_like_mask,
                     {.samples = samples_with(kind, *memory, batch), .source = batch.source}};
      if (origin && !in_worker) {
        add_mark(memory->region, kind,
                 with_note(*origin, std::make_shared<LoaderNote>(std::move(flaw.note))));
        continue;
      }
      if (origin && flaw.how == HowBorn::Computed) {
        flaw.note.from_worker = explain_birth(*origin);
      } else if (origin && kind == kNaN) {
        flaw.note.from_worker = line_that_wrote(*origin);
      }
      flaws.push_back(std::move(flaw));
    }
  }
  return flaws;
}

void adopt_batch(std::span<const at::Tensor> tensors, Batch batch, std::vector<BatchFlaw> flaws) {
  for (BatchFlaw& flaw : flaws) {
    const auto memory =
        flaw.tensor < tensors.size() ? memory_of(tensors[flaw.tensor]) : std::nullopt;
    if (!memory) continue;
    static const OpInfo& loader = pseudo_op("a DataLoader worker");
    const bool has_op = flaw.how == HowBorn::Computed || flaw.how == HowBorn::Literal;
    auto origin = make_origin(flaw.kind, has_op ? flaw.how : HowBorn::Outside,
                              has_op ? &loader : nullptr, current_context());
    flaw.note.has_left_worker = !batch.from_worker.empty();
    flaw.note.source = batch.source;
    origin->looks_like_mask = flaw.looks_like_mask;
    origin->loader = std::make_shared<LoaderNote>(std::move(flaw.note));
    add_mark(memory->region, flaw.kind, origin);
  }
  register_batch(tensors, std::move(batch));
}

}  // namespace torchblame::detail
