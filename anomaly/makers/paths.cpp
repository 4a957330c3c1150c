#include "anomaly/makers/paths.h"

#include <algorithm>
#include <unordered_map>

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxAncestors = 4096;

// The later of the makings that gave a tensor its values and its shape.
const Making* latest_of(const History& history, const Sight& sight) {
  const Making* writer = history.last_seen_writer_of(sight);
  const Making* shaper = history.shaper_of(sight);
  return shaper != nullptr && (writer == nullptr || shaper->number > writer->number) ? shaper
                                                                                     : writer;
}

// It maps each ancestor to the making that has read it, which is null for the first.
using Readers = std::unordered_map<const Making*, const Making*>;

Ancestry search(const History& history, const Sight& sight, Readers& readers) {
  Ancestry ancestry;
  const auto visit = [&](const Sight& read, const Making* reader) {
    const Making* maker =
        ancestry.makings.size() < kMaxAncestors ? latest_of(history, read) : nullptr;
    ancestry.is_complete &= maker != nullptr && !maker->has_more_operands;
    if (maker != nullptr && readers.emplace(maker, reader).second)
      ancestry.makings.push_back(maker);
  };
  visit(sight, nullptr);
  // NOLINTNEXTLINE(modernize-loop-convert): the loop adds to the list
  for (std::size_t next = 0; next < ancestry.makings.size(); ++next) {
    const Making* making = ancestry.makings[next];
    for (const Glimpse& operand : making->operands()) visit(making->sight_of(operand), making);
  }
  return ancestry;
}

}  // namespace

std::optional<Lead> find_cut(const History& history, const Sight& input, const Sight& output) {
  const auto lead_to = [](const Making* making, Reach reach) {
    return Lead{making, reach, std::nullopt, making->result.form};
  };
  Readers readers;
  const Ancestry ancestry = search(history, output, readers);
  if (ancestry.makings.empty()) return std::nullopt;
  const Making* maker = history.shaper_of(input);
  if (maker != nullptr && maker->number > ancestry.makings.front()->number &&
      maker->act != Act::Fills)
    return lead_to(maker, Reach::FirstFilled);
  for (const Making* user : ancestry.makings) {
    const auto used = std::ranges::find_if(user->operands(), [&](const Glimpse& each) {
      return each.storage == input.tensor.storage && each.tensor == input.tensor.tensor;
    });
    // Without a making that spans both moments, the address may have been another tensor's.
    const Making* root = history.root_of(input);
    if (used == user->operands().end() || history.root_of(user->sight_of(*used)) != root) continue;
    if (!used->requires_grad) return lead_to(user, Reach::Earliest);
    for (const Making* step = user; step != nullptr; step = readers.at(step)) {
      if (!step->result.requires_grad) return lead_to(step, Reach::Introduced);
    }
  }
  return std::nullopt;
}

Ancestry ancestry_of(const History& history, const Sight& sight) {
  Readers readers;
  return search(history, sight, readers);
}

}  // namespace torchblame::detail
