// A column of N values meets a row of N, so that the loss is a mean over all N * N pairs.

#include <algorithm>

#include "anomaly/findings/describe.h"
#include "anomaly/findings/lost_graphs.h"

namespace torchblame::detail {
namespace {

// torch's loss functions expand both operands before any arithmetic.
const Value& unexpanded(const Value& value) {
  return value.is(Math::Expand) ? *value.inputs[0] : value;  // NOLINT(*-const-ref-from-parameter)
}

// True for [N, 1, 1, 1] and [N], as for any rank above 2. Nobody asks for pairs in that way.
bool is_long_column_beside(const Value& column, const Value& row) {
  return column.form.rank() > 2 && row.form.rank() == 1 && row.numel > 1 &&
         column.form.sizes[0] == row.numel && column.numel == row.numel;
}

// True for that, and for [N, 1, rest] and [N, rest].
bool is_column_beside(const Value& column, const Value& row) {
  if (is_long_column_beside(column, row)) return true;
  const auto wide = column.form.shape();
  const auto narrow = row.form.shape();
  return !narrow.empty() && wide.size() == narrow.size() + 1 && wide[0] > 1 && wide[1] == 1 &&
         wide[0] == narrow[0] && std::ranges::equal(wide.subspan(2), narrow.subspan(1));
}

bool is_elementwise(const Value& value) {
  return value.passes_on() || value.is(Special::Detach) ||
         (value.op != nullptr && (value.op->has(kPointwise) || value.op->family == Family::Loss));
}

// Gradient caching makes a leaf of what a model has computed.
bool is_cached(const Value& value, const Graph& graph) {
  return value.source == Source::Leaf && !value.inputs.empty() &&
         !cuts_behind(*value.inputs[0], graph, nullptr).empty();
}

// Weights alone, such as learnt thresholds, are as many as the samples only by chance.
bool depends_on_data(const Value& value, const Graph& graph) {
  bool depends = value.source != Source::Leaf && value.inputs.empty();
  each_behind(value.inputs, [&](const Value& each) {
    depends |= each.source == Source::Function || (!each.has_graph && each.numel > 1) ||
               is_cached(each, graph);
    return !depends && each.source != Source::Leaf;
  });
  return depends || !value.has_graph;
}

// To turn a vector into a column just before it meets a row is how one asks for all pairs.
bool was_made_a_column_for(const Value& column, const Value& meeting) {
  const Value* view = &column;
  while (!view->views_vector && is_elementwise(*view)) {
    const auto input = std::ranges::find_if(view->inputs, [&](const Value* each) {
      return std::ranges::equal(each->form.shape(), view->form.shape());
    });
    if (input == view->inputs.end()) break;
    view = *input;
  }
  if (!view->views_vector && !view->is(Math::Unsqueeze)) return false;
  const Place made = place_of(lines_of(view->trace));
  const Place met = place_of(lines_of(meeting.trace));
  return !made.file || (made.file == met.file && made.function == met.function);
}

// The tensor of which a value is only a view, or a scaled or shifted form.
const Value& unscaled(const Value& value) {
  const auto is_tensor = [](const Value* each) { return each->numel > 1; };
  const Value* found = &value;
  while ((found->source == Source::View || is_elementwise(*found)) &&
         std::ranges::count_if(found->inputs, is_tensor) == 1)
    found = *std::ranges::find_if(found->inputs, is_tensor);
  return *found;
}

// The weight that the op behind a score has read, if that op is a layer's.
const Weight* last_weight_of(const Value* score) {
  score = &unscaled(*score);
  if (score->op == nullptr || score->op->family != Family::MatrixProduct || score->inputs.empty())
    return nullptr;
  const Value* weight = score->inputs.back();
  while (weight->source == Source::View && !weight->inputs.empty()) weight = weight->inputs[0];
  return weight->weight.get();
}

// A tensor that stays while the batches change, such as a list of offsets, is not one of samples.
bool outlasts_batches(const Value& constant, const Value& prediction, const Graph& graph) {
  bool has_new_data = false;
  each_behind(prediction.inputs, [&](const Value& each) {
    has_new_data |=
        !each.has_graph && each.inputs.empty() && each.numel > 1 && graph.is_of_this_pass(each);
    return !has_new_data && each.source != Source::Leaf;
  });
  return has_new_data && !graph.is_of_this_pass(constant);
}

class Broadcast final : public Detector {
 public:
  using Detector::Detector;

  void see_pass(const Pass& pass) override {
    const Graph& graph = pass.graph;
    std::vector<const Value*> meetings;
    readers_.clear();
    each_behind(pass.losses, [&](const Value& value) {
      if (value.source == Source::Leaf || value.source == Source::Function ||
          (!graph.is_of_this_pass(value) && !value.has_graph))
        return false;
      for (const Value* input : value.inputs) readers_.emplace(input, &value);
      if (value.inputs.size() == 2 && is_elementwise(value)) {
        const Value& first = unexpanded(*value.inputs[0]);
        const Value& second = unexpanded(*value.inputs[1]);
        if (is_column_beside(first, second) || is_column_beside(second, first))
          meetings.push_back(&value);
      }
      return true;
    });
    std::ranges::sort(meetings, {}, &Value::id);
    for (const Value* meeting : meetings) {
      if (inquiry.is_settled(FindingCode::Broadcast, meeting->trace)) continue;
      const Answer answer =
          is_only_averaged(*meeting, meetings, graph) ? judge(*meeting, graph) : Answer::Meant;
      if (answer != Answer::NotYetKnown) inquiry.settle(FindingCode::Broadcast, meeting->trace);
      if (answer == Answer::Fault) report(*meeting);
    }
    is_first_pass_ = false;
  }

 private:
  enum class Answer : std::uint8_t { Fault, Meant, NotYetKnown };

  std::vector<const Value*> readers_of(const Value& value) const {
    std::vector<const Value*> found;
    for (auto [each, end] = readers_.equal_range(&value); each != end; ++each)
      found.push_back(each->second);
    return found;
  }

  // A target that has a value for each pair shows that pairs are meant.
  static bool has_own_pairs(const Value& reader, const Value& meeting,
                            const std::vector<const Value*>& meetings, const Graph& graph) {
    bool has = false;
    each_behind(reader.inputs, [&](const Value& each) {
      if (unexpanded(each).numel != meeting.numel || &each == &meeting ||
          (each.has_graph && std::ranges::count(meetings, &each) > 0))
        return false;
      has |= !is_elementwise(each) || !graph.is_of_this_pass(each);
      return !has;
    });
    return has;
  }

  bool is_only_averaged(const Value& meeting, const std::vector<const Value*>& meetings,
                        const Graph& graph) const {
    std::set<const Value*> seen;
    for (std::vector<const Value*> pending{&meeting}; !pending.empty();) {
      const Value& value = *pending.back();
      pending.pop_back();
      if (value.numel == 1 || !seen.insert(&value).second) continue;
      for (const Value* reader : readers_of(value)) {
        const bool is_total =
            reader->numel == 1 && (reader->is(Math::Sum, Math::Mean) || is_elementwise(*reader));
        if (!is_total && !(is_elementwise(*reader) && reader->numel == value.numel)) return false;
        if (reader->inputs.size() > 1 && has_own_pairs(*reader, meeting, meetings, graph))
          return false;
        pending.push_back(reader);
      }
    }
    return true;
  }

  // Nobody wants the mean of the squared errors of all pairs, which only fits the mean.
  bool is_squared_error(const Value& meeting) const {
    const std::vector<const Value*> squares = readers_of(meeting);
    return meeting.is(Math::Subtract) && std::ranges::all_of(squares, [&](const Value* square) {
             return square->is(Math::Power) &&
                    std::ranges::all_of(readers_of(*square), [](const Value* each) {
                      return each->is(Math::Sum, Math::Mean);
                    });
           });
  }

  // True if this N x N result has no graph, and is later the target for N predictions, as in the
  // loss of Q-learning.
  bool is_target_of_rows(const Value& meeting) const {
    std::set<const Value*> seen;
    for (std::vector<const Value*> pending{&meeting}; !pending.empty();) {
      const Value& target = *pending.back();
      pending.pop_back();
      const auto has_value_for_each_row = [&](const Value* each) {
        const std::int64_t size = unexpanded(*each).numel;
        return each->has_graph && size * size == target.numel;
      };
      for (const Value* reader : readers_of(target)) {
        if (!reader->has_graph) {
          if (seen.insert(reader).second) pending.push_back(reader);
        } else if ((reader->is(Math::Subtract) ||
                    (reader->op && reader->op->family == Family::Loss)) &&
                   std::ranges::any_of(reader->inputs, has_value_for_each_row)) {
          return true;
        }
      }
    }
    return false;
  }

  Answer judge(const Value& meeting, const Graph& graph) const {
    const Value* column = &unexpanded(*meeting.inputs[0]);
    const Value* row = &unexpanded(*meeting.inputs[1]);
    if (!is_column_beside(*column, *row)) std::swap(column, row);
    // A survey begins at the first node, and may have missed what a cached leaf was made from.
    if (!depends_on_data(*column, graph) || !depends_on_data(*row, graph))
      return is_first_pass_ ? Answer::NotYetKnown : Answer::Meant;
    if (meeting.inputs[0]->is(Math::Expand) || meeting.inputs[1]->is(Math::Expand))
      return called_at(lines_of(meeting.trace)).function.ends_with("_loss") ? Answer::Fault
                                                                            : Answer::Meant;
    if (column->has_graph && row->has_graph) return Answer::Meant;
    if (!meeting.has_graph && !is_target_of_rows(meeting)) return Answer::Meant;
    // Two outputs of one layer are being ranked against each other.
    if (const Weight* weight = last_weight_of(column); weight && weight == last_weight_of(row))
      return Answer::Meant;
    if (is_squared_error(meeting)) return Answer::Fault;
    // A slice of an old tensor is a batch, so only arithmetic is looked through.
    const Value& given = column->has_graph ? *row : *column;
    const Value& constant = unscaled(given).numel == given.numel ? unscaled(given) : given;
    if ((!is_long_column_beside(*column, *row) && was_made_a_column_for(*column, meeting)) ||
        outlasts_batches(constant, column->has_graph ? *column : *row, graph))
      return Answer::Meant;
    return is_first_pass_ && constant.source == Source::Unknown ? Answer::NotYetKnown
                                                                : Answer::Fault;
  }

  void report(const Value& meeting) {
    FindingFacts facts{.code = FindingCode::Broadcast, .op = meeting.op->stem};
    for (const Value* input : meeting.inputs)
      facts.tensors.push_back(facts_of(unexpanded(*input).form));
    TensorFacts pairs =
        facts.tensors[facts.tensors[0].shape.size() > facts.tensors[1].shape.size() ? 0 : 1];
    const std::size_t rank_of_row =
        std::min(facts.tensors[0].shape.size(), facts.tensors[1].shape.size());
    pairs.shape[pairs.shape.size() - rank_of_row] = pairs.shape[0];
    facts.tensors.push_back(std::move(pairs));
    inquiry.findings.emplace_back(start_finding(std::move(facts), meeting.trace.resolve()))
        .blame.op = meeting.op->name;
  }

  RecordMultimap<const Value*, const Value*> readers_;
  bool is_first_pass_ = true;
};

}  // namespace

std::unique_ptr<Detector> broadcast_detector(Inquiry& inquiry) {
  return std::make_unique<Broadcast>(inquiry);
}

}  // namespace torchblame::detail
