#include "anomaly/nonfinite/deferred/candidates.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_set>
#include <utility>

#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/collectives.h"
#include "anomaly/nonfinite/unscanned.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxRivals = 256;

// In the order of suspicion.
enum class Suspicion : std::uint8_t { Singular, Literal, Unusual, Arrival, Overflow };

struct Candidate {
  Suspicion suspicion;
  std::size_t entry;
  auto operator<=>(const Candidate&) const = default;
};

Kinds literals_of(Entry& entry) {
  Kinds kinds = 0;
  for (const c10::IValue& argument : entry.boxed_arguments())
    kinds |= argument.isDouble() ? kinds_of(argument.toDouble()) : 0;
  for (const Use& operand : entry.operands()) {
    if (operand.view.sizes().empty() && !operand.constant.empty())
      kinds |= kinds_of(
          read_element(operand.view.type(), operand.constant.data() + operand.view.region().begin));
  }
  return kinds;
}

HowBorn how_born(Suspicion suspicion) {
  if (suspicion == Suspicion::Literal) return HowBorn::Literal;
  return suspicion == Suspicion::Arrival ? HowBorn::Outside : HowBorn::Computed;
}

bool narrows(Entry& entry, const Use& result) {
  return entry.op->family == Family::Copy &&
         std::ranges::any_of(entry.operands(), [&](const Use& operand) {
           const double largest = largest_of(operand.view.type());
           return largest == 0 ? result.view.type() == c10::kHalf
                               : largest > largest_of(result.view.type());
         });
}

// The result is empty for an op that cannot make a non-finite value from finite ones.
std::optional<Suspicion> suspicion_of(Entry& entry, const Use& result, NonFinite kind) {
  const OpInfo& op = *entry.op;
  const bool is_empty =
      std::ranges::any_of(entry.operands(), [](const Use& each) { return each.view.numel() == 0; });
  if (is_singular(entry) || (is_empty && !op.only_copies())) return Suspicion::Singular;
  if (op.only_copies()) {
    if ((literals_of(entry) & kind) != 0) return Suspicion::Literal;
    return narrows(entry, result) ? std::optional(Suspicion::Overflow) : std::nullopt;
  }
  if (op.cannot_make_nan() && !op.has(kInfIsOverflow)) return std::nullopt;
  if (op.has(kFills)) return std::nullopt;
  const bool only_overflows =
      op.has(kInfIsOverflow) || (op.growth != Growth::Unknown && !op.has(kTakesMasks));
  return only_overflows ? Suspicion::Overflow : Suspicion::Unusual;
}

bool may_drop_values(const OpInfo& op) {
  return op.family == Family::Where || op.family == Family::MaskedFill || op.takes_indices() ||
         op.special == Special::Repair;
}

// The results that are not known behind a bad spot, and the known bad values that flow into them.
class Gap {
 public:
  Gap(const Flow& flow, Spot bad, NonFinite kind, bool is_refuted)
      : flow_(flow),
        bad_(bad),
        kind_(kind),
        is_refuted_(is_refuted),
        is_open_(is_refuted && bad.use->is_result && bad.use->basis == Basis::Inferred) {
    if (bad.use->is_result) {
      visit(bad);
    } else {
      follow(bad);
    }
    while (!queue_.empty()) {
      const Spot next = queue_.back();
      queue_.pop_back();
      is_open_ = true;
      visit(next);
    }
  }

  Guess guess() {
    // Nothing is unknown, unless the value was only found in the op's result later.
    if (!is_open_ && (!bad_.use->is_result || bad_.use->basis != Basis::Inferred ||
                      !candidates_.empty() || carried_.kinds() != 0))
      return {};
    if (kept_) return {kept_};
    const OriginPtr carrier =
        carried_.best(kind_) && is_unexpected(*carried_[kind_]) ? carried_[kind_] : carried_.best();
    const bool is_suspect = carrier && is_unexpected(*carrier);
    if (carrier && (candidates_.empty() || (is_suspect && !has_rival_to(*carrier))))
      return {carrier};
    if (candidates_.empty() && !from_peers_) return {.is_from_outside = true};
    if (candidates_.empty()) return {from_peers_};
    const bool is_likeliest = is_suspect || (carrier && carrier->kind == kind_ &&
                                             candidates_.begin()->suspicion > Suspicion::Singular);
    return {with_doubt(is_likeliest ? carrier : nullptr, carrier)};
  }

 private:
  void visit(Spot result) {
    Entry& entry = flow_.entry(result.entry);
    if (entry.op->special == Special::Collective) {
      from_peers_ = origins_after_collective({}, *entry.op, entry.context)[kind_];
    } else if (const auto suspicion = suspicion_of(entry, *result.use, kind_)) {
      candidates_.insert({*suspicion, result.entry});
    }
    may_drop_ |= may_drop_values(*entry.op);
    for (Use* operand : entry.feeding(*result.use)) {
      if (!operand->kinds) {
        follow({result.entry, operand});
      } else if (operand->origins) {
        carry(*operand->origins, *operand);
      }
    }
  }

  void carry(const Origins& origins, const Use& holder) {
    carried_.offer(origins);
    // A weight that holds -inf on purpose still does so after each update.
    if (holder.access == Access::Update &&
        holder.view.storage().id() == bad_.use->view.storage().id() && origins[kind_] &&
        (kind_ != kNaN || !may_drop_)) {
      kept_ = origins[kind_];
    }
  }

  void follow(Spot read) {
    const Sources sources = flow_.sources_of(read);
    for (const Spot& write : sources.writes) {
      if (!write.use->kinds) {
        if (seen_.insert(write.use).second) queue_.push_back(write);
      } else if (write.use->origins) {
        carry(*write.use->origins, *read.use);
        const bool is_part = !read.use->kinds && !read.use->view.contains(write.use->view);
        may_drop_ |= is_part;
        is_open_ |= is_part;
      }
    }
    if (!sources.reach_back || read.use->kinds) return;
    const Origins marked = marks_in(read.use->view.region());
    carry(marked, *read.use);
    // As on the CPU, the marks speak for what was overwritten, and for what is too large to read.
    if (marked[kind_] || read.use->access != Access::Read ||
        is_sampled(flow_.entry(read.entry), *read.use))
      return;
    is_open_ = true;
    if (OriginPtr older = guess_from_unscanned(read.use->view.region(), kind_))
      older_.push_back(older->context);
    candidates_.insert({Suspicion::Arrival, read.entry});
  }

  // A NaN spreads, unless an op drops it. An Inf may vanish, while another op makes the NaN.
  bool has_rival_to(const Origin& carrier) const {
    if (from_peers_ && candidates_.empty()) return false;
    return may_drop_ ||
           (carrier.kind != kind_ && candidates_.begin()->suspicion <= Suspicion::Singular);
  }

  OriginPtr with_doubt(const OriginPtr& first, const OriginPtr& carrier) const {
    const Candidate& likeliest = *candidates_.begin();
    const Entry& entry = flow_.entry(likeliest.entry);
    auto origin = first
                      ? std::make_shared<Origin>(static_cast<const BirthRecord&>(first->blamed()))
                      : make_origin(kind_, how_born(likeliest.suspicion), entry.op, entry.context);
    Doubt doubt{older_, is_refuted_ || !older_.empty() || from_peers_ ||
                            (origin->doubt && origin->doubt->may_be_older)};
    std::unordered_set<std::uint64_t> stacks;
    for (const Candidate& candidate : candidates_) {
      const Context& context = flow_.entry(candidate.entry).context;
      if (stacks.insert(context.stacks_hash()).second) doubt.rivals.push_back(context);
      doubt.may_be_older |=
          candidate.suspicion == Suspicion::Arrival || stacks.size() == kMaxRivals;
      if (stacks.size() == kMaxRivals) break;
    }
    if (carrier) doubt.rivals.insert(doubt.rivals.begin(), carrier->blamed().context);
    if (carrier && carrier->blamed().doubt)
      std::ranges::copy(carrier->blamed().doubt->rivals, std::back_inserter(doubt.rivals));
    if (origin->op == nullptr) origin->op = entry.op;
    origin->doubt = std::make_shared<Doubt>(std::move(doubt));
    return origin;
  }

  const Flow& flow_;
  Spot bad_;
  NonFinite kind_;
  bool is_refuted_;
  bool is_open_;  // Some value on the way is not known.
  std::vector<Spot> queue_;
  std::unordered_set<const Use*> seen_;
  std::set<Candidate> candidates_;
  Origins carried_;
  OriginPtr kept_;  // The bad storage held such a value before the ops that wrote to it.
  OriginPtr from_peers_;
  std::vector<Context> older_;  // These ops wrote, in an earlier step, a tensor that is gone.
  bool may_drop_ = false;
};

}  // namespace

bool is_singular(const Entry& entry) {
  if (entry.op->is(Family::Divide)) {
    return std::ranges::any_of(entry.uses,
                               [](const Use& use) {
                                 return !use.is_result && use.argument == 1 &&
                                        (!use.is_number || use.constant.empty() ||
                                         read_element(use.view.type(), use.constant.data()) == 0);
                               }) ||
           number_at(entry.arguments, 1) == 0.0;
  }
  const auto exponent = entry.op->is(Family::Power) ? number_at(entry.arguments, 1) : std::nullopt;
  return exponent ? *exponent < 0 || *exponent != std::trunc(*exponent)
                  : may_be_singular(*entry.op);
}

bool may_be_singular(const OpInfo& op) {
  switch (op.family) {
    case Family::Divide:
    case Family::Power:
    case Family::ArcSine:
    case Family::ArcTanh:
    case Family::Exp:
    case Family::Factorization:
    case Family::Log:
    case Family::Reciprocal:
    case Family::ReciprocalRoot:
    case Family::Remainder:
    case Family::SquareRoot:
    case Family::StandardDeviation:
      return true;
    default:
      return false;
  }
}

bool is_sampled(const Entry& entry, const Use& operand) {
  return entry.uses.size() > entry.operand_count &&
         is_sampled(*entry.op, operand.view.numel(), entry.uses[entry.operand_count].view.numel());
}

Guess guess_origin(const Flow& flow, Spot bad, NonFinite kind, bool is_refuted) {
  return Gap(flow, bad, kind, is_refuted).guess();
}

}  // namespace torchblame::detail
