#include "anomaly/makers/values.h"

#include <algorithm>
#include <vector>

namespace torchblame::detail {
namespace {

constexpr int kMaxJoins = 3;

bool is_joining(const OpInfo& op) {
  return op.family == Family::Concatenate || op.family == Family::Stack;
}

bool passes_values_on(const Making& making) {
  return making.op->has(kSelects) && !making.operands().empty() && making.act != Act::WritesPart;
}

std::optional<Lead> follow_through_joins(const History& history, Sight sight, int joins);

// The parts of a batch are mostly made on one line, which is then the line of the whole.
Lead follow_parts(const History& history, const Making& join, int joins) {
  const Lead joined{&join, Reach::Joined, std::nullopt, join.result.form};
  if (joins == 0 || join.has_more_operands) return joined;
  std::optional<Lead> common;
  for (const Glimpse& part : join.operands()) {
    const auto lead = follow_through_joins(history, join.sight_of(part), joins - 1);
    if (!lead || (common && common->making->trace != lead->making->trace)) return joined;
    common = lead;
  }
  return common.value_or(joined);
}

std::optional<Lead> follow_through_joins(const History& history, Sight sight, int joins) {
  for (const Making* last = nullptr;;) {
    const Making* writer = history.writer_of(sight);
    if (writer == nullptr) return lost_after(last);
    if (writer->act == Act::WritesPart)
      return Lead{writer, Reach::LastWritten, std::nullopt, writer->result.form};
    if (is_joining(*writer->op)) return follow_parts(history, *writer, joins);
    if (!passes_values_on(*writer)) {
      Lead lead = end_at(*writer);
      const bool mixes = writer->op->only_copies() && !writer->operands().empty();
      if (writer->act != Act::Adopts) lead.reach = mixes ? Reach::Joined : Reach::Introduced;
      return lead;
    }
    sight = writer->sight_of(writer->operands().front());
    last = writer;
  }
}

}  // namespace

std::optional<Lead> follow_values(const History& history, Sight sight) {
  return follow_through_joins(history, sight, kMaxJoins);
}

const Making* find_underflow(const History& history, Sight sight) {
  bool has_been_summed = false;
  for (const Making* writer = history.last_seen_writer_of(sight); writer != nullptr;
       writer = history.writer_of(sight)) {
    if (writer->act == Act::WritesPart || writer->operands().empty()) return nullptr;
    const bool is_cast = writer->op->family == Family::Copy;
    // Values of either sign can also sum to 0.
    if (writer->rounding == Rounding::ToZero) return is_cast && has_been_summed ? nullptr : writer;
    has_been_summed |= writer->op->has(kKeepsZeros);
    if (!writer->op->has(kSelects | kKeepsZeros) ||
        (is_cast && (writer->rounding == Rounding::Unknown ||
                     encoding_of(writer->result.form.type) == nullptr)))
      return nullptr;
    sight = writer->sight_of(writer->operands().front());
  }
  return nullptr;
}

}  // namespace torchblame::detail
