#include "anomaly/graph/values.h"

#include <algorithm>
#include <vector>

namespace torchblame::detail {
namespace {

constexpr int kMaxJoins = 3;

bool is_joining(const OpInfo& op) {
  return op.family == Family::Concatenate || op.family == Family::Stack;
}

bool passes_values_on(const Value& made) {
  return made.op->has(kSelects) && !made.reads.empty() && made.act != Act::WritesPart;
}

std::optional<TrailEnd> follow_through_joins(TensorRead read, int joins);

// The parts of a batch are mostly made on one line, which is then the line of the whole.
TrailEnd follow_parts(const Value& join, int joins) {
  const TrailEnd joined{&join, Reach::Joined};
  if (joins == 0 || join.has_more_operands) return joined;
  std::optional<TrailEnd> common;
  for (const TensorRead& part : join.reads) {
    const auto end = follow_through_joins(part, joins - 1);
    if (!end || (common && !are_of_one_line(*common->value, *end->value))) return joined;
    common = end;
  }
  return common.value_or(joined);
}

std::optional<TrailEnd> follow_through_joins(TensorRead read, int joins) {
  for (const Value* last = nullptr;;) {
    const Value* writer = writer_of(read);
    if (writer == nullptr) return lost_after(last);
    if (writer->act == Act::WritesPart) return TrailEnd{writer, Reach::LastWritten};
    if (is_joining(*writer->op)) return follow_parts(*writer, joins);
    if (!passes_values_on(*writer)) {
      TrailEnd end = end_at(*writer);
      const bool mixes = writer->op->only_copies() && !writer->reads.empty();
      if (writer->act != Act::Adopts) end.reach = mixes ? Reach::Joined : Reach::Introduced;
      return end;
    }
    read = writer->reads.front();
    last = writer;
  }
}

}  // namespace

std::optional<TrailEnd> follow_values(TensorRead read) {
  return follow_through_joins(read, kMaxJoins);
}

const Value* find_underflow(TensorRead read) {
  bool has_been_summed = false;
  for (const Value* writer = last_seen_writer_of(read); writer != nullptr;
       writer = writer_of(read)) {
    if (writer->act == Act::WritesPart || writer->reads.empty()) return nullptr;
    const bool is_cast = writer->op->family == Family::Copy;
    // Values of either sign can also sum to 0.
    if (writer->rounding == Rounding::ToZero) return is_cast && has_been_summed ? nullptr : writer;
    has_been_summed |= writer->op->has(kKeepsZeros);
    if (!writer->op->has(kSelects | kKeepsZeros) ||
        (is_cast &&
         (writer->rounding == Rounding::Unknown || encoding_of(writer->form.type) == nullptr)))
      return nullptr;
    read = writer->reads.front();
  }
  return nullptr;
}

}  // namespace torchblame::detail
