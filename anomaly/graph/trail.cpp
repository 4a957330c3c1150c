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

}  // namespace torchblame::detail
