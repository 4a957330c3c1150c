#include "anomaly/makers/record.h"

#include <c10/core/GradMode.h>
#include <algorithm>
#include <cmath>
#include "anomaly/base/thread_state.h"
#include "anomaly/makers/archive.h"
#include "anomaly/provenance/marks.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::uint64_t kRingSize = 1024;
// A dead storage that stays pinned splits the heap. Most are dead by this age, and large ones are
// also swept by their bytes.
constexpr std::uint64_t kReleaseAge = 16;
// A tensor that is read at a greater age has been archived, and a younger one is still in the ring
// when its reader is.
constexpr std::uint64_t kArchiveAge = kRingSize / 2;
constexpr int kOpsNearLargeTensor = 64;
constexpr std::size_t kMaxResults = 4;
constexpr std::int64_t kMaxTestedCast = 65536;

// Each op comes here, so the ring holds weak references of its own and asks `storages.h` for none.
using Pin = c10::weak_intrusive_ptr<c10::StorageImpl>;

class Makings {
 public:
  // The caller fills in the rest of the making before it lets go of the lock.
  Making& add(const OpInfo& op, Trace::OfCall&& caller, Act act, const at::Tensor& result) {
    const std::uint64_t number = making_count() + 1;
    set_making_count(number);
    release_if_dead(number - kReleaseAge, number);
    if (pin_at(number - kArchiveAge)) retire(number - kArchiveAge, number);
    Making& making = at(number);
    making.number = number;
    making.held_until = Making::kStillHeld;
    making.op = &op;
    making.trace = std::move(caller.trace);
    making.call = caller.key;
    making.act = act;
    making.rounding = Rounding::Unknown;
    making.operand_count = 0;
    making.has_more_operands = false;
    if (!making.result.take(result)) return making;
    pin_at(number) = result.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl();
    if (act != Act::Makes) return making;
    const std::size_t bytes = host_bytes_of(*storage_of(result));
    if (const std::size_t due = schedule_.count(bytes)) [[unlikely]] {
      sweep(due, number);
      if (bytes >= SweepSchedule::kPeriod)
        thread_state().ops_near_large_tensor = kOpsNearLargeTensor;
    }
    return making;
  }

  // `now` is the number of the making that is being recorded, or that will be next.
  [[gnu::noinline]] void sweep(std::size_t newest, std::uint64_t now) {
    for (std::uint64_t age = 1; age <= newest && age < kArchiveAge; ++age)
      release_if_dead(now - age, now);
    release_dead_storages(newest);
  }

  std::vector<Making> all() const {
    std::vector<Making> makings;
    std::ranges::copy_if(ring_, std::back_inserter(makings),
                         [](const Making& each) { return each.result.storage != nullptr; });
    archive_.copy_into(makings);
    return makings;
  }

 private:
  Making& at(std::uint64_t number) { return ring_[number % kRingSize]; }
  std::optional<Pin>& pin_at(std::uint64_t number) { return pins_[number % kArchiveAge]; }

  void release(std::uint64_t number, std::uint64_t now) {
    pin_at(number).reset();
    at(number).held_until = now;
  }

  void release_if_dead(std::uint64_t number, std::uint64_t now) {
    if (const auto& pin = pin_at(number); pin && pin->expired()) release(number, now);
  }

  [[gnu::noinline]] void retire(std::uint64_t number, std::uint64_t now) {
    const Making& making = at(number);
    const auto& pin = pin_at(number);
    // What a graph has saved lives long in a deep model, and is no operand of a later op.
    const bool is_activation = making.act == Act::Makes && making.result.requires_grad;
    if (!is_activation && pin && !pin->expired() && archive_.admits(making, now)) {
      const WeakStorage storage = weak_storage_of(*pin);
      if (making.act == Act::Views) {
        archive_.add_view(storage, making);
      } else {
        archive_.add(storage, lineage_of(making, now));
      }
    }
    release(number, now);
  }

  [[gnu::noinline]] RecordVector<Making> lineage_of(const Making& heir, std::uint64_t now) {
    RecordVector<Making> lineage;
    c10::SmallVector<Sight, 16> wanted;
    c10::SmallVector<Sight, 16> archived;
    const auto keep = [&](const Making& making) {
      lineage.push_back(making);
      for (const Glimpse& operand : making.operands()) {
        // The archive has the earlier makings of the heir's own storage.
        if (operand.storage == heir.result.storage || operand.storage == making.result.storage)
          continue;
        (archive_.knows(making.sight_of(operand)) ? archived : wanted)
            .push_back(making.sight_of(operand));
      }
    };
    keep(heir);
    for (std::uint64_t number = heir.number - 1;
         number > 0 && number + kRingSize > now && !wanted.empty() &&
         lineage.size() < Archive::kMaxLineage;
         --number) {
      const Making& older = at(number);
      const auto is_read = [&](const Sight& sight) { return older.concerns(sight); };
      if (std::ranges::none_of(wanted, is_read)) continue;
      if (older.act == Act::Makes)
        wanted.erase(std::remove_if(wanted.begin(), wanted.end(), is_read), wanted.end());
      keep(older);
    }
    // The archive pins the heir's storage alone.
    for (Making& ancestor : std::span(lineage).subspan(1))
      ancestor.held_until = std::min(ancestor.held_until, heir.number);
    for (const Sight& read : archived) archive_.extend(lineage, read);
    return lineage;
  }

  std::array<Making, kRingSize> ring_;
  std::array<std::optional<Pin>, kArchiveAge> pins_;
  SweepSchedule schedule_;
  Archive archive_;
};

Trace::OfCall find_caller() {
  Trace::OfCall caller = Trace::capture_call();
  if (caller.needs_capture) [[unlikely]]
    thread_state().set_unfinished_trace(true);
  return caller;
}

// A factory fills a tensor that the program has not been given yet.
bool is_new(const at::Tensor& target) {
  return target.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr &&
         target.storage().use_count() == 1;
}

[[gnu::noinline]] Act act_of_write(const Call& call, const Operand& target) {
  if (call.op.changes_only_view) return Act::Adopts;
  const at::Tensor& tensor = *target.tensor;
  Glimpse ordinary;
  if (!ordinary.take(tensor) || call.op.takes_indices() ||
      tensor.nbytes() != storage_of(tensor)->nbytes())
    return Act::WritesPart;
  if (target.access == Access::Update) return Act::Updates;
  return is_new(tensor) ? Act::Makes : Act::Fills;
}

void add_operand(Making& making, const at::Tensor& operand) {
  if (making.operand_count == Making::kMaxOperands) [[unlikely]] {
    making.has_more_operands = true;
    // Of a long list, one that has the result's dtype tells most.
    const auto has_type = [&](const Glimpse& each) {
      return each.form.type == making.result.form.type;
    };
    if (operand.scalar_type() != making.result.form.type ||
        std::ranges::any_of(making.slots, has_type))
      return;
    --making.operand_count;
  }
  if (making.slots[making.operand_count].take(operand)) {
    ++making.operand_count;
  } else {
    making.has_more_operands = true;
  }
}

[[gnu::noinline, gnu::cold]] Rounding rounding_of_cast(const at::Tensor& source) {
  constexpr double kSmallestHalf = 0x1p-25;
  const auto memory = memory_of(source);
  if (!memory || !memory->on_cpu() || memory->impl->numel() > kMaxTestedCast ||
      !memory->region.dense)
    return Rounding::Unknown;
  const auto test = [&](const auto* values) {
    bool has_tiny = false;
    for (const auto value : std::span(values, memory->impl->numel()))
      has_tiny |= value != 0 && std::abs(value) <= kSmallestHalf;
    return has_tiny ? Rounding::ToZero : Rounding::None;
  };
  const void* data = memory->layout.data;
  if (memory->type == c10::kFloat) return test(static_cast<const float*>(data));
  return memory->type == c10::kDouble ? test(static_cast<const double*>(data)) : Rounding::Unknown;
}

Rounding rounding_of(const Call& call, const at::Tensor& result) {
  const at::Tensor& source =
      *call.operands[call.op.family == Family::Copy ? call.operands.size() - 1 : 0].tensor;
  // A mask of -inf gives an exact 0.
  if (call.op.has(kUnderflows))
    return may_be_marked(storage_of(source)) ? Rounding::None : Rounding::ToZero;
  const bool narrows = result.scalar_type() == c10::kHalf && source.scalar_type() != c10::kHalf;
  return narrows ? rounding_of_cast(source) : Rounding::None;
}

void note_result(const Call& call, const Operand& result, Trace::OfCall&& caller) {
  const OpInfo& op = call.op;
  Act act = result.access == Access::Read ? Act::Makes : act_of_write(call, result);
  if (op.special == Special::Detach) act = Act::Views;
  const Rounding rounding = op.has(kUnderflows) || op.family == Family::Copy
                                ? rounding_of(call, *result.tensor)
                                : Rounding::Unknown;
  const Locked<Makings> makings;
  Making& making = makings->add(op, std::move(caller), act, *result.tensor);
  making.rounding = rounding;
  if (op.special == Special::Lift || act == Act::Adopts) return;
  bool reads_graph = false;
  for (const Operand& operand : call.operands) {
    if (operand.access == Access::Overwrite ||
        operand.tensor->unsafeGetTensorImpl()->is_wrapped_number())
      continue;
    if (op.has(kColumns) && operand.column != result.column) continue;
    add_operand(making, *operand.tensor);
    reads_graph |= making.operand_count > 0 && making.slots[making.operand_count - 1].requires_grad;
  }
  // autograd gives the result its node only after this has run.
  making.result.requires_grad = reads_graph && op.special != Special::Detach &&
                                c10::GradMode::is_enabled() &&
                                encoding_of(making.result.form.type) != nullptr;
}

// The other results of these are statistics that only backward reads.
bool has_one_result_of_use(const OpInfo& op) {
  return op.family == Family::LayerNorm || op.family == Family::ChannelNorm ||
         op.family == Family::ClassLoss || op.has(kTakesMasks);
}

}  // namespace

[[gnu::hot, gnu::noinline, gnu::flatten]] void note_making(const Call& call) {
  std::span<const Operand> results = call.results;
  if (results.empty() ||
      (call.op.special == Special::Detach && !call.operands[0].tensor->requires_grad()))
    return;
  if (results.size() > 1) {
    if (has_one_result_of_use(call.op)) {
      const auto made = std::ranges::find(results, Access::Read, &Operand::access);
      results = {made == results.end() ? results.begin() : made, 1};
    }
    results = results.first(std::min(results.size(), kMaxResults));
  }
  for (const Operand& result : results) {
    Trace::OfCall caller = find_caller();
    if (!caller.trace) return;
    note_result(call, result, std::move(caller));
  }
}

[[gnu::hot, gnu::noinline, gnu::flatten]] void note_view(const OpInfo& op, const at::Tensor& base,
                                                         std::span<const at::Tensor> views) {
  std::size_t recorded = 0;
  for (const at::Tensor& view : views) {
    if (recorded > 0 &&
        (view.is_nested() || view.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
         view.sizes() == (&view - 1)->sizes()))
      continue;
    Trace::OfCall caller = find_caller();
    if (!caller.trace || ++recorded > kMaxResults) return;
    const Locked<Makings> makings;
    Making& making = makings->add(op, std::move(caller), Act::Views, view);
    if (views.size() > 1) making.result.tensor = 0;
    add_operand(making, base);
    making.result.requires_grad =
        making.operand_count > 0 && making.slots[0].requires_grad && c10::GradMode::is_enabled();
  }
}

void note_source(const OpInfo& op, const at::Tensor& tensor, Act act) {
  if (Trace::OfCall caller = find_caller(); caller.trace)
    Locked<Makings>()->add(op, std::move(caller), act, tensor);
}

[[gnu::noinline, gnu::cold]] void sweep_before_op(ThreadState& thread) {
  --thread.ops_near_large_tensor;
  Locked<Makings>()->sweep(2 * SweepSchedule::kFewest, making_count() + 1);
}

std::vector<Making> known_makings() {
  return Locked<Makings>()->all();
}

}  // namespace torchblame::detail
