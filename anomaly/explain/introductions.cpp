#include "anomaly/explain/introductions.h"

#include <algorithm>
#include <map>
#include <utility>

#include "anomaly/explain/sites.h"
#include "anomaly/graph/forms.h"
#include "anomaly/graph/graph.h"
#include "anomaly/record/batches.h"

namespace torchblame::detail {
namespace {

// A layer makes its weights with `empty`, which is not seen, and fills them in the same call.
Reach reach_of(const TrailEnd& end, Property property, Frames stack) {
  if (property == Property::Graph) return end.reach;
  const bool is_in_constructor = std::ranges::any_of(stack, [](const StackFrame& frame) {
    return frame.owner == Owner::Framework && frame.function.ends_with(".__init__");
  });
  return end.reach == Reach::FirstFilled && is_in_constructor ? Reach::Introduced : end.reach;
}

std::optional<IntroducedAt> describe_on(const TrailEnd& end, Property property, Frames stack) {
  if (!has_blamable_frame(stack)) return std::nullopt;
  return IntroducedAt{
      {reach_of(end, property, stack), called_at_origin(stack), end.value->op->stem,
       end.before ? std::optional(facts_of(*end.before)) : std::nullopt, facts_of(end.after)},
      place_of(stack)};
}

std::optional<TrailEnd> follow_property(const TensorRead& operand, const Offender& offender) {
  return offender.property == Property::Value ? follow_values(operand)
                                              : follow_form(operand, offender);
}

bool stacks_samples(const Value& made) {
  return made.is(Family::Stack) && !made.reads.empty();
}

std::optional<IntroducedAt> seen_in_worker(const Batch& batch, const TrailEnd& end,
                                           Property property) {
  const auto storage = std::ranges::find(batch.from_worker, end.value->storage);
  if (end.value->act != Act::Adopts || storage == batch.from_worker.end()) return std::nullopt;
  for (const WorkerTrail& trail : batch.source->trails) {
    if (std::cmp_equal(trail.tensor, storage - batch.from_worker.begin()) &&
        trail.property == (property == Property::Shape ? Property::Rank : property) &&
        (property != Property::Size || std::cmp_equal(trail.dim, end.dim)))
      return IntroducedAt{trail.introduction, trail.place};
  }
  return std::nullopt;
}

// Looks up each stack once, as most properties of a batch come from the same few lines.
class LoaderFollower {
 public:
  const Stack& stack_of(const Value& value) {
    const auto [place, is_new] = stacks_.try_emplace(value.trace.node());
    if (is_new) place->second = value.trace.resolve(Naming::CallOnly);
    return place->second;
  }

  // The result is empty unless the trail leads past the loader's own op at `end`.
  std::optional<IntroducedAt> past_collator(const TrailEnd& end, const Offender& offender,
                                            const BatchSource& source) {
    if (offender.property == Property::Size && stacks_samples(*end.value) && end.dim == 0)
      return std::nullopt;
    // torch's own ops there only take a sample from its tensor, and stack it with others.
    if (offender.property == Property::Rank && !end.value->reads.empty())
      return follow(end.value->reads.front(), offender, source);
    if (!source.sample_line) return std::nullopt;
    return IntroducedAt{{.reach = Reach::Sampled}, *source.sample_line};
  }

  std::optional<IntroducedAt> follow(const TensorRead& read, const Offender& offender,
                                     const BatchSource& source) {
    const auto end = follow_property(read, offender);
    if (!end && !source.sample_line) return std::nullopt;
    if (!end) return IntroducedAt{{.reach = Reach::Sampled}, *source.sample_line};
    const Stack& stack = stack_of(*end->value);
    return is_loaders_own(stack) ? past_collator(*end, offender, source)
                                 : describe_on(*end, offender.property, stack);
  }

 private:
  std::map<const TraceNode*, Stack> stacks_;
};

}  // namespace

std::optional<IntroducedAt> describe_end(const TrailEnd& end, Property property) {
  return describe_on(end, property, end.value->trace.resolve(Naming::CallOnly));
}

Trail follow_operand(const TensorRead& operand, const Offender& offender) {
  const auto end = follow_property(operand, offender);
  if (!end) return {};
  Trail trail;
  if (end->promoter != nullptr)
    trail.promotion =
        describe_end({end->promoter, Reach::Introduced, end->promoted->form()}, offender.property);
  LoaderFollower follower;
  const Stack& stack = follower.stack_of(*end->value);
  if (const auto batch = batch_fetched_at(end->value->tick); batch && batch->source) {
    trail.origin = is_loaders_own(stack) ? follower.past_collator(*end, offender, *batch->source)
                                         : seen_in_worker(*batch, *end, offender.property);
  }
  if (!trail.origin) trail.origin = describe_on(*end, offender.property, stack);
  return trail;
}

std::vector<WorkerTrail> follow_batch(std::span<const at::Tensor> tensors,
                                      const BatchSource& source) {
  std::vector<WorkerTrail> trails;
  Graph graph;
  LoaderFollower follower;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    TensorRead whole = graph.read_of(seen_now(tensors[position]));
    // In a worker torch stacks the samples into shared memory, which nobody else has seen yet.
    const Value* writer = last_seen_writer_of(whole);
    const bool is_stacked = writer != nullptr && writer->act != Act::Makes &&
                            stacks_samples(*writer) && writer->form == whole.form();
    whole.is_shared &= !is_stacked;
    const auto add = [&](Property property, std::int64_t dim) {
      const bool is_of_sample = is_stacked && property != Property::Value;
      const Offender offender{.property = property, .dim = is_of_sample && dim > 0 ? dim - 1 : dim};
      auto found = follower.follow(is_of_sample ? writer->reads.front() : whole, offender, source);
      if (!found) return;
      // The sizes of this batch need not be those of a later one.
      Introduction& introduction = found->introduction;
      introduction.is_in_worker = introduction.reach != Reach::Sampled;
      introduction.after.shape.clear();
      if (introduction.before) introduction.before->shape.clear();
      trails.push_back({position, property, dim, std::move(introduction), std::move(found->place)});
    };
    for (const Property property : {Property::Dtype, Property::Rank, Property::Value})
      add(property, 0);
    for (std::int64_t dim = is_stacked ? 1 : 0; dim < whole.form().rank(); ++dim)
      add(Property::Size, dim);
  }
  return trails;
}

}  // namespace torchblame::detail
