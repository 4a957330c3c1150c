#include "anomaly/record/collective_calls.h"

#include <array>
#include <atomic>
#include <cstring>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "anomaly/base/torch_compat.h"
#include "anomaly/record/lines.h"
#include "anomaly/record/node_trace.h"

namespace torchblame::detail {

struct CollectiveRow {
  std::string_view name;
  std::string_view op;  // Ops that can pair up share this.
  int compared = -1;    // The tensors of this argument have the same bytes in all on each rank.
  int given = compared;
  Direction direction = Direction::All;
};

namespace {

constexpr auto kCollectives = std::to_array<CollectiveRow>({
    {"c10d::allreduce_", "all_reduce", 0},
    {"c10d::allreduce_coalesced_", "all_reduce", 0},
    {"c10d::broadcast_", "broadcast", 0},
    {"c10d::reduce_", "reduce", 0},
    {"c10d::allgather_", "all_gather", 0, 1},
    {"c10d::_allgather_base_", "all_gather", 0, 1},
    {"c10d::allgather_coalesced_", "all_gather", 0, 1},
    {"c10d::allgather_into_tensor_coalesced_", "all_gather", 0, 1},
    {"c10d::reduce_scatter_", "reduce_scatter", 1},
    {"c10d::_reduce_scatter_base_", "reduce_scatter", 1},
    {"c10d::reduce_scatter_tensor_coalesced_", "reduce_scatter", 1},
    {"c10d::gather_", "gather", 1},
    {"c10d::scatter_", "scatter", 0},
    {"c10d::alltoall_", "all_to_all", -1, 1},
    {"c10d::alltoall_base_", "all_to_all", 1},
    {"c10d::barrier", "barrier"},
    {"c10d::monitored_barrier_", "monitored_barrier"},
    {"c10d::send", "send", 0, 0, Direction::Send},
    {"c10d::recv_", "recv", 0, 0, Direction::Receive},
    {"c10d::recv_any_source_", "recv", 0, 0, Direction::Receive},
});

struct RecordedCalls {
  RecordMap<std::uint64_t, std::uint16_t> channels;
  RecordMap<std::uint64_t, std::uint16_t> sites;
  SeenTensor latest_operand;
};

JobRecord* running_job() {
  JobRecord* job = own_job();
  return job != nullptr && job->ranks > 0 && job->leaving == Leaving::NotYet ? job : nullptr;
}

struct Tensors {
  explicit Tensors(const c10::IValue& value) { add(value); }

  void add(const c10::IValue& value) {
    if (value.isList()) {
      for (const c10::IValue& each : value.toListRef()) add(each);
    } else if (value.isTensor() && value.toTensor().defined()) {
      last = &value.toTensor();
      ++count;
      is_ordinary &= ordinary_storage_of(*last->unsafeGetTensorImpl()) != nullptr;
      if (is_ordinary) bytes += last->numel() * static_cast<std::int64_t>(last->itemsize());
    }
  }

  const at::Tensor* last = nullptr;
  std::size_t count = 0;
  std::int64_t bytes = 0;
  bool is_ordinary = true;
};

// A cast by type would need symbols that a build of torch without c10d lacks.
c10d::ProcessGroup& group_in(const c10::IValue& value) {
  // NOLINTNEXTLINE(*-static-cast-downcast): the schema says that it is one
  return static_cast<c10d::ProcessGroup&>(*value.toObjectRef().getSlot(0).toCapsule());
}

std::optional<std::uint16_t> find_group(JobRecord& job, std::string_view name) {
  const std::span groups = job.groups.items();
  const auto found =
      std::ranges::find(groups, name, [](const auto& each) { return each.name.view(); });
  if (found != groups.end()) return found - groups.begin();
  if (job.groups.is_full() || name.empty() || name.size() > NameText::capacity())
    return std::nullopt;
  job.groups.push_back({});
  job.groups.items().back().name.set(name);
  return groups.size();
}

// The result is the position of the entry for a key, which is added if there is room.
template <class List, class Entry>
std::optional<std::uint16_t> find_or_add(RecordMap<std::uint64_t, std::uint16_t>& positions,
                                         std::uint64_t key, List& list, const Entry& fresh) {
  if (const auto known = positions.find(key); known != positions.end()) return known->second;
  if (list.is_full()) return std::nullopt;
  list.push_back(fresh);
  return positions[key] = list.items().size() - 1;
}

// A GPU's backward pass runs on a thread that has no line of its own.
LineId line_of_call(const CollectiveRow* row) {
  const Trace& stack = stack_of_op(false);
  const LineId line = line_of(stack);
  const ThreadState& thread = thread_state();
  if (thread.backward_depth == 0 && is_in_backward_pass()) return line_of(backward_caller());
  if (line != 0 && !thread.counts_lines && run_progress().backward_calls == 0) follow_this_thread();
  if (thread.counts_lines) count_line(stack, row);
  return line;
}

}  // namespace

bool begin_job(std::string_view key, int ranks) {
  JobRecord* job = add_own_job();
  if (job == nullptr) return false;
  const Locked<RecordedCalls> calls;
  *calls = {};
  std::memset(static_cast<void*>(job), 0, sizeof(*job));
  forget_lines();
  note_activity(*own_record());
  job->joined_at = job->called_at = record_time();
  job->ranks = ranks;
  job->key.set(key);
  return true;
}

void record_group(std::string_view name, std::string_view members, int size, int own_rank,
                  double timeout) {
  JobRecord* job = running_job();
  const Locked<RecordedCalls> lock;
  const auto position = job == nullptr ? std::nullopt : find_group(*job, name);
  if (!position) return;
  RecordedGroup& group = job->groups.items()[*position];
  group.members.set(members.size() <= PathText::capacity() ? members : "");
  group.size = size;
  group.own_rank = own_rank;
  group.timeout = timeout;
}

std::optional<Collective> Collective::of(const c10::FunctionSchema& schema) {
  const auto* row = std::ranges::find(kCollectives, schema.name(), &CollectiveRow::name);
  const auto position_of = [&](std::initializer_list<std::string_view> names) {
    std::optional<std::size_t> found;
    for (const std::string_view name : names) {
      if (const auto position = schema.argumentIndexWithName(name)) found = *position;
    }
    return found;
  };
  const auto group = row == kCollectives.end() ? std::nullopt : position_of({"process_group"});
  if (!group) return std::nullopt;
  Collective collective;
  collective.row_ = row;
  collective.group_ = *group;
  collective.rank_ = position_of({"root_rank", "src", "dst"});
  collective.is_async_ = position_of({"async_op"});
  collective.splits_ = position_of({"input_split_sizes"});
  return collective;
}

RecordedCall Collective::describe(std::span<const c10::IValue> arguments) const {
  RecordedCall call{.root = rank_ ? static_cast<int>(arguments[*rank_].toInt()) : -1, .bytes = -1};
  const Tensors given(arguments[std::max(row_->given, 0)]);
  call.is_on_device = given.last != nullptr && !given.last->is_cpu();
  call.is_blocking = !call.is_on_device && is_async_ && !arguments[*is_async_].toBool();
  if (row_->given < 0 || given.last == nullptr) return call;
  call.dtype.set(name_of(given.last->scalar_type()));
  call.has_shape = given.count == 1 && given.is_ordinary &&
                   std::cmp_less_equal(given.last->dim(), RecordedCall::kMaxDims);
  for (const std::int64_t size : call.has_shape ? given.last->sizes() : c10::IntArrayRef())
    call.shape.push_back(size);
  // Ranks that give splits of their own may exchange any amounts.
  const bool has_splits = splits_ && !(arguments[*splits_].toListRef().empty() &&
                                       arguments[*splits_ - 1].toListRef().empty());
  if (row_->compared < 0 || has_splits) return call;
  if (const Tensors compared(arguments[row_->compared]); compared.is_ordinary)
    call.bytes = compared.bytes;
  return call;
}

bool Collective::record(std::span<const c10::IValue> arguments) const {
  JobRecord* job = running_job();
  const Tensors given(arguments[std::max(row_->given, 0)]);
  if (job == nullptr || (given.last != nullptr && given.last->is_meta())) return false;
  c10d::ProcessGroup& group = group_in(arguments[group_]);
  if (group.getSize() < 2 || !group.hasBackends()) return false;
  RecordedCall call = describe(arguments);
  RecordedSite site{.line = line_of_call(row_)};
  site.op.set(row_->op);
  RecordedChannel channel{.direction = row_->direction, .peer = -1};
  if (channel.direction != Direction::All) std::swap(channel.peer, call.root);

  const Locked<RecordedCalls> calls;
  const auto known_group = find_group(*job, group.getGroupName());
  if (!known_group) return false;
  channel.group = *known_group;
  job->groups.items()[channel.group].size = group.getSize();
  job->groups.items()[channel.group].own_rank = group.getRank();
  if (is_in_backward_pass()) ++job->groups.items()[channel.group].calls_in_backward;
  const auto key_of = [](std::uint64_t high, std::uint64_t middle, std::uint32_t low) {
    return (high << 48U) | (middle << 32U) | low;
  };
  const auto known_channel = find_or_add(
      calls->channels,
      key_of(channel.group, static_cast<std::uint64_t>(channel.direction), channel.peer),
      job->channels, channel);
  site.channel = known_channel.value_or(0);
  const auto known_site =
      known_channel
          ? find_or_add(calls->sites, key_of(site.channel, row_ - kCollectives.data(), site.line),
                        job->sites, site)
          : std::nullopt;
  job->called_at = record_time();
  if (ProcessRecord* record = own_record()) note_activity(*record);
  if (known_channel) call.number = ++job->channels.items()[site.channel].count;
  job->has_lost_calls |= !known_channel;
  if (!known_site) return false;
  call.site = *known_site;
  ++job->sites.items()[call.site].count;
  job->calls[job->call_count % job->calls.size()] = call;
  std::atomic_ref(job->call_count).store(job->call_count + 1, std::memory_order_release);
  calls->latest_operand = call.has_shape ? seen_now(*given.last) : SeenTensor();
  return true;
}

void forget_latest_call() {
  JobRecord* job = running_job();
  const Locked<RecordedCalls> calls;
  if (job == nullptr || job->call_count == 0) return;
  RecordedSite& site = job->sites.items()[job->calls[--job->call_count % job->calls.size()].site];
  --site.count;
  --job->channels.items()[site.channel].count;
  calls->latest_operand = {};
}

std::optional<GroupCalls> calls_of_group(std::string_view name) {
  JobRecord* job = running_job();
  const Locked<RecordedCalls> lock;
  const auto position = job == nullptr ? std::nullopt : find_group(*job, name);
  if (!position) return std::nullopt;
  GroupCalls calls{.in_backward = job->groups.items()[*position].calls_in_backward};
  for (const RecordedChannel& channel : job->channels.items()) {
    if (channel.group == *position && channel.direction == Direction::All)
      calls.all = channel.count;
  }
  return calls;
}

SeenTensor latest_operand() {
  return Locked<RecordedCalls>()->latest_operand;
}

}  // namespace torchblame::detail
