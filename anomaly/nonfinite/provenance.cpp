#include "anomaly/nonfinite/provenance.h"

#include <algorithm>
#include <utility>

#include "anomaly/nonfinite/unscanned.h"

namespace torchblame::detail {
namespace {

// A line that keeps making non-finite values without harm is soon no longer measured in full.
constexpr std::uint32_t kThoroughBirths = 4;

bool deserves_measuring(const Origin& origin) {
  return origin.history && origin.history->births.fetch_add(1) < kThoroughBirths;
}

// Where the values in the inputs of one op came from.
class Inputs {
 public:
  Inputs(const OpInfo& op, Probe& probe) : op_(op), probe_(probe) {}

  Origins trace(std::size_t index, const Input& input, const Region* output) {
    const Origins marked = marks_in(input.region);
    Origins held;
    for (const NonFinite kind : kEachKind) {
      if ((input.kinds.value_or(marked.kinds()) & kind) == 0) continue;
      held[kind] = marked[kind];
      // What a loader received has no line until an op of the program reads it.
      const bool unplaced = held[kind] && held[kind]->op == nullptr &&
                            held[kind]->how == HowBorn::Outside && op_.family != Family::PinMemory;
      if (held[kind] && !unplaced) continue;
      held[kind] = explain(index, input.region, kind, output, held[kind]);
      add_mark(input.region, kind, held[kind]);
    }
    return held;
  }

  OriginPtr explain(std::size_t index, const Region& region, NonFinite kind, const Region* output,
                    const OriginPtr& unplaced = nullptr) {
    // A backend may fill a buffer of its own, and then copy that to the collective's target.
    for (const Region* target : {&region, op_.only_copies() ? output : nullptr}) {
      if (target == nullptr) continue;
      if (OriginPtr received = expected_from_collective(*target)[kind]) return received;
    }
    if (OriginPtr maker = probe_.maker_of(index, kind)) return maker;
    if (OriginPtr guess = unplaced ? nullptr : guess_from_unscanned(region, kind)) return guess;
    auto origin = make_origin(kind, HowBorn::Outside, &op_, probe_.context());
    origin->facts.result = probe_.input_facts(index, deserves_measuring(*origin));
    origin->holder = region.weak_storage();
    if (unplaced) origin->loader = unplaced->loader;
    // `torch.where(mask, x, -inf)` wraps its number in a tensor that no op made.
    if (origin->facts.result.shape.empty() && !origin->facts.result.is_parameter &&
        op_.only_copies() && kind != kNaN) {
      origin->how = HowBorn::Literal;
    }
    return origin;
  }

 private:
  const OpInfo& op_;
  Probe& probe_;
};

class Attribution {
 public:
  Attribution(const Event& event, Probe& probe)
      : event_(event), op_(*event.op), probe_(probe), inputs_(op_, probe) {
    held_.reserve(event.inputs.size());
    for (std::size_t i = 0; i < event.inputs.size(); ++i) {
      held_.push_back(inputs_.trace(i, event.inputs[i], &event.output.region));
      all_.offer(held_.back());
    }
  }

  OriginPtr origin_of(NonFinite kind) {
    OriginPtr inherited = passed_on(kind);
    if (inherited) {
      // A harmless NaN elsewhere in an operand, say a missing label, must not hide a new one.
      if (kind != kNaN || op_.only_copies() || is_prime_suspect(*inherited)) return inherited;
      const auto witness = probe_.witness(kind);
      if (!witness) return inherited;
      OriginPtr born = computed(kind, infs_at(witness));
      return is_likelier(*born, *inherited) ? born : inherited;
    }
    if ((event_.literals & (kind == kNaN ? Kinds{kNaN} : kInfs)) != 0) return literal(kind);

    const Origins infs = infs_at(op_.only_copies() ? std::nullopt : probe_.witness(kind));
    const bool has_inf = infs.kinds() != 0 || (event_.literals & kInfs) != 0;
    const bool can_make =
        op_.only_copies() ? event_.narrows : (kind != kNaN || !op_.cannot_make_nan() || has_inf);
    if (!can_make) {
      const auto unread =
          std::ranges::find_if(event_.inputs, [](const Input& input) { return !input.kinds; });
      if (unread != event_.inputs.end()) {
        const auto index = static_cast<std::size_t>(unread - event_.inputs.begin());
        return inputs_.explain(index, unread->region, kind, &event_.output.region);
      }
    }
    OriginPtr inf = infs.best();
    if (kind != kNaN && inf && !is_mask(*inf)) return inf;  // Only its sign has changed.
    return computed(kind, infs);
  }

  // The kinds that the output's storage did not hold from these origins before.
  Kinds newly_held(const Origins& origins) const {
    Kinds fresh = origins.kinds();
    for (std::size_t i = 0; i < held_.size(); ++i) {
      if (event_.inputs[i].region.storage != event_.output.region.storage) continue;
      for (const NonFinite kind : kEachKind) {
        if (held_[i][kind] == origins[kind]) fresh &= ~kind;
      }
    }
    return fresh;
  }

 private:
  static bool is_prime_suspect(const Origin& origin) {
    const Origin& blamed = origin.blamed();
    return blamed.how == HowBorn::Computed &&
           (!blamed.history || blamed.history->healthy_steps == 0);
  }

  // Of rival origins, one whose values `where` or `fmax` has left out is not to blame.
  OriginPtr passed_on(NonFinite kind) const {
    const auto is_rival = [&](const Origins& held) {
      return held[kind] && held[kind] != all_[kind];
    };
    if (std::ranges::none_of(held_, is_rival)) return all_[kind];
    Origins passing;
    for (std::size_t i = 0; i < held_.size(); ++i) {
      if (held_[i][kind] && probe_.may_pass_on(i, kind)) passing.offer(kind, held_[i][kind]);
    }
    return passing[kind] ? passing[kind] : all_[kind];
  }

  // An Inf from outside is a mask if healthy steps have had it too, and bad data otherwise. With
  // too few steps to tell, only -inf that meets a softmax is taken for a mask.
  bool is_mask(const Origin& inf) const {
    if (inf.how != HowBorn::Outside) return inf.how == HowBorn::Literal;
    const std::uint32_t healthy = inf.history ? inf.history->healthy_steps.load() : 0;
    const bool undecided = healthy == 1 || inf.context.backward_calls == 0;
    return healthy > 1 || (undecided && inf.kind == kNegInf && op_.has(kTakesMasks));
  }

  // The Infs that took part in a result: those at its position if that is known, else all.
  Origins infs_at(const std::optional<std::vector<Kinds>>& witness) const {
    Origins infs;
    for (std::size_t i = 0; i < held_.size(); ++i) {
      for (const NonFinite kind : {kPosInf, kNegInf}) {
        if (!witness || ((*witness)[i] & kind) != 0) infs.offer(kind, held_[i][kind]);
      }
    }
    // exp(-inf) is 0, and one +inf spoils any softmax row.
    if (op_.family == Family::Exp || (infs[kPosInf] && op_.has(kTakesMasks)))
      infs[kNegInf] = nullptr;
    return infs;
  }

  OriginPtr literal(NonFinite kind) {
    auto origin = make_origin(kind, HowBorn::Literal, &op_, probe_.context());
    origin->facts = probe_.facts(false);
    return origin;
  }

  OriginPtr computed(NonFinite kind, const Origins& infs) {
    auto origin = make_origin(kind, HowBorn::Computed, &op_, probe_.context());
    origin->cause = infs.best();
    origin->cause_is_mask = origin->cause && is_mask(*origin->cause);
    const bool takes_blame = !origin->cause || origin->cause_is_mask;
    origin->facts = probe_.facts(takes_blame && deserves_measuring(*origin));
    // Masks are built as the log of zeros and ones, or from finfo.min, which overflows in a sum.
    origin->looks_like_mask =
        kind == kNegInf && std::ranges::any_of(origin->facts.operands, [&](const auto& operand) {
          if (op_.family == Family::Log)
            return operand.census && operand.census->min == 0.0 && operand.census->max == 1.0;
          return operand.largest > 0 && operand.witness == -operand.largest;
        });
    return origin;
  }

  const Event& event_;
  const OpInfo& op_;
  Probe& probe_;
  Inputs inputs_;
  std::vector<Origins> held_;
  Origins all_;
};

}  // namespace

Origins attribute(const Event& event, Probe& probe) {
  const Output& output = event.output;
  Origins origins;
  if (output.kinds == 0) {
    replace_marks(output.region, origins);
    return origins;
  }
  Attribution attribution(event, probe);
  Kinds suspect = 0;
  for (const NonFinite kind : kEachKind) {
    if ((output.kinds & kind) == 0) continue;
    if (event.presumed != nullptr) origins[kind] = (*event.presumed)[kind];
    if (!origins[kind]) origins[kind] = attribution.origin_of(kind);
    note_in_use(*origins[kind]);
    const bool is_computed = origins[kind]->blamed().how == HowBorn::Computed;
    const bool may_be_computed = kind == kNaN || origins[kind]->blamed().doubt;
    if (is_computed || (may_be_computed && output.in_place)) suspect |= kind;
  }
  suspect &= event.excused ? 0 : attribution.newly_held(origins);
  NewSuspects suspects{suspect};
  if (suspect != 0) {
    Context context = probe.context();
    suspects.line = context.stacks_hash();
    if (output.in_place)
      suspects.write =
          make_record<Write>(Write{std::move(context), event.op, probe.written_parameter()});
  }
  replace_marks(output.region, origins, suspects);
  return origins;
}

Origins origins_on_arrival(const Region& region, Kinds kinds, const OpInfo& reader, Probe& probe) {
  return Inputs(reader, probe).trace(0, {region, kinds}, nullptr);
}

}  // namespace torchblame::detail
