#include "anomaly/graph/paths.h"

#include <algorithm>
#include <unordered_map>

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxAncestors = 4096;

// The later of the ops that gave a tensor its values and its shape.
const Value* latest_of(const TensorRead& read) {
  const Value* writer = last_seen_writer_of(read);
  const Value* shaper = shaper_of(read);
  return shaper != nullptr && (writer == nullptr || shaper->tick > writer->tick) ? shaper : writer;
}

// This maps each ancestor to the op that has read it, which is null for the first.
using Readers = std::unordered_map<const Value*, const Value*>;

Ancestry search(const TensorRead& read, Readers& readers) {
  Ancestry ancestry;
  const auto visit = [&](const TensorRead& operand, const Value* reader) {
    const Value* maker = ancestry.values.size() < kMaxAncestors ? latest_of(operand) : nullptr;
    ancestry.is_complete &= maker != nullptr && !maker->has_more_operands;
    if (maker != nullptr && readers.emplace(maker, reader).second) ancestry.values.push_back(maker);
  };
  visit(read, nullptr);
  // NOLINTNEXTLINE(modernize-loop-convert): the loop adds to the list
  for (std::size_t next = 0; next < ancestry.values.size(); ++next) {
    const Value* made = ancestry.values[next];
    for (const TensorRead& operand : made->reads) visit(operand, made);
  }
  return ancestry;
}

}  // namespace

std::optional<TrailEnd> why_unreached(const TensorRead& input, const TensorRead& output) {
  Readers readers;
  const Ancestry ancestry = search(output, readers);
  if (ancestry.values.empty()) return std::nullopt;
  const Value* maker = shaper_of(input);
  if (maker != nullptr && maker->tick > ancestry.values.front()->tick && maker->act != Act::Fills)
    return TrailEnd{maker, Reach::FirstFilled};
  for (const Value* user : ancestry.values) {
    const auto used = std::ranges::find_if(user->reads, [&](const TensorRead& each) {
      return each.storage == input.storage && each.view.tensor == input.view.tensor;
    });
    // Without a root that spans both moments, the address may have been another tensor's.
    const Value* root = root_of(input);
    if (used == user->reads.end() || root_of(*used) != root) continue;
    if (!used->requires_grad) return TrailEnd{user, Reach::Earliest};
    for (const Value* step = user; step != nullptr; step = readers.at(step)) {
      if (!step->has_graph) return TrailEnd{step, Reach::Introduced};
    }
  }
  return std::nullopt;
}

Ancestry ancestry_of(const TensorRead& read) {
  Readers readers;
  return search(read, readers);
}

}  // namespace torchblame::detail
