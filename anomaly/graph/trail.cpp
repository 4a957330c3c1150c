#include "anomaly/graph/trail.h"

#include <algorithm>
#include <ranges>
#include <vector>

namespace torchblame::detail {
namespace {

// What ops have done to the storage since it was made, newest first.
std::vector<const Value*> results_in(const TensorRead& read) {
  std::vector<const Value*> found;
  for (const Value* each = read.latest; each != nullptr; each = each->earlier) {
    found.push_back(each);
    if (each->act == Act::Makes) break;
  }
  return found;
}

constexpr int kMaxJoins = 3;

bool is_joining(const OpInfo& op) {
  return op.family == Family::Concatenate || op.family == Family::Stack;
}

bool passes_values_on(const Value& made) {
  return made.op->has(kSelects) && !made.reads.empty() && made.act != Act::WritesPart;
}

// The tensor that an array has become is the origin of that array's values, whenever they were set.
bool may_be_written_elsewhere(const TensorRead& read, const Value& writer) {
  const Value* root = read.is_shared ? root_of(read) : nullptr;
  return root != nullptr && root->act != Act::Adopts && !(root == &writer && root->is_shared) &&
         (root->act == Act::Makes || !root->is_shared);
}

std::optional<TrailEnd> follow_through_joins(TensorRead read, int joins);

// The parts of a batch are mostly made on one line, which is then the line of the whole.
TrailEnd follow_parts(const Value& join, int joins) {
  TrailEnd joined{&join, Reach::Joined};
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
    if (may_be_written_elsewhere(read, *writer)) return TrailEnd{writer, Reach::Shared};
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

const Value* root_of(const TensorRead& read) {
  const std::vector<const Value*> results = results_in(read);
  for (const Value* each : results | std::views::reverse) {
    if (each->act != Act::Makes && each->act != Act::Fills && each->act != Act::Adopts) continue;
    return each->form.type == read.form().type ? each : nullptr;
  }
  return nullptr;
}

const Value* shaper_of(const TensorRead& read) {
  std::vector<const Value*> alike = results_in(read);
  std::erase_if(
      alike, [&](const Value* each) { return each->sets_values() || each->form != read.form(); });
  for (const Value* view : alike) {
    // A survey sees the `detach` by which an unwritten tensor becomes a parameter.
    if (view->earlier == nullptr && view->is(Special::Detach)) continue;
    if (view->view.tensor == read.view.tensor) return view;
  }
  const Value* root = root_of(read);
  if (root != nullptr && root->form == read.form()) return root;
  // The tensor is one of many from a split, or has taken a view's place, as a parameter does.
  const bool is_one_line = std::ranges::all_of(
      alike, [&](const Value* each) { return are_of_one_line(*each, *alike.front()); });
  return !alike.empty() && is_one_line ? alike.front() : nullptr;
}

const Value* writer_of(const TensorRead& read) {
  const Value* writer = last_seen_writer_of(read);
  if (writer == nullptr) return nullptr;
  // torch counts a write after it has been logged.
  return read.view.version - writer->view.version <= (writer->act == Act::Makes ? 0U : 1U)
             ? writer
             : nullptr;
}

const Value* last_seen_writer_of(const TensorRead& read) {
  const Value* oldest = nullptr;
  for (const Value* each = read.latest; each != nullptr; each = each->earlier) {
    if (each->sets_values()) return each;
    oldest = each;
  }
  return oldest != nullptr && oldest->act == Act::Adopts ? oldest : nullptr;
}

bool are_of_one_line(const Value& first, const Value& second) {
  return first.trace == second.trace || first.trace.hash_of_lines(Naming::CallOnly) ==
                                            second.trace.hash_of_lines(Naming::CallOnly);
}

TrailEnd end_at(const Value& value) {
  TrailEnd end{&value, Reach::Introduced};
  if (value.act == Act::Adopts || value.has_more_operands) end.reach = Reach::Earliest;
  if (!value.reads.empty()) end.before = value.reads.front().form();
  return end;
}

std::optional<TrailEnd> follow_values(TensorRead read) {
  return follow_through_joins(read, kMaxJoins);
}

RoundedAt find_underflow(TensorRead read) {
  bool has_been_summed = false;
  for (const Value* writer = last_seen_writer_of(read); writer != nullptr;
       writer = writer_of(read)) {
    if (writer->act == Act::WritesPart || writer->reads.empty()) return {};
    if (writer->rounding == Rounding::FromOne) {
      const auto end = follow_values(writer->reads.front());
      const bool is_squashed =
          end && end->reach == Reach::Introduced && end->value->is(Math::Sigmoid, Math::Softmax);
      return {is_squashed ? end->value : nullptr, true};
    }
    const bool is_cast = writer->op->family == Family::Copy;
    // Values of either sign can also sum to 0.
    if (writer->rounding == Rounding::ToZero)
      return {is_cast && has_been_summed ? nullptr : writer};
    has_been_summed |= writer->op->has(kKeepsZeros);
    if (!writer->op->has(kSelects | kKeepsZeros) ||
        (is_cast &&
         (writer->rounding == Rounding::Unknown || encoding_of(writer->form.type) == nullptr)))
      return {};
    read = writer->reads.front();
  }
  return {};
}

}  // namespace torchblame::detail
