#include "anomaly/provenance/provenance.h"

#include <algorithm>
#include <utility>

#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

// A line that keeps making non-finite values without harm is soon no longer measured in full.
constexpr std::uint32_t kThoroughBirths = 4;

bool deserves_measuring(const Origin& origin) {
  return origin.site && origin.site->births.fetch_add(1) < kThoroughBirths;
}

// Where the values in the inputs of one op came from.
class Inputs {
 public:
  Inputs(const OpInfo& op, Evidence& evidence) : op_(op), evidence_(evidence) {}

  Origins trace(std::size_t index, const Input& input, const Region* output) {
    const Origins marked = marks_in(input.region);
    Origins held;
    for (const Kind kind : kEachKind) {
      if ((input.kinds.value_or(marked.kinds()) & kind) == 0) continue;
      held[kind] = marked[kind];
      // What a loader delivered has no line until an op of the program reads it.
      const bool unplaced = held[kind] && held[kind]->op == nullptr &&
                            held[kind]->source == Source::Outside && op_.stem != "pin_memory";
      if (held[kind] && !unplaced) continue;
      held[kind] = explain(index, input.region, kind, output, held[kind]);
      add_mark(input.region, kind, held[kind]);
    }
    return held;
  }

  OriginPtr explain(std::size_t index, const Region& region, Kind kind, const Region* output,
                    const OriginPtr& unplaced = nullptr) {
    // A backend may fill a buffer of its own, and then copy that to the collective's target.
    for (const Region* target : {&region, op_.moves ? output : nullptr}) {
      if (target == nullptr) continue;
      if (OriginPtr delivered = expected_delivery(*target)[kind]) return delivered;
    }
    if (OriginPtr maker = evidence_.maker_of(index, kind)) return maker;
    auto origin = make_origin(kind, Source::Outside, &op_, evidence_.context());
    origin->facts.result = evidence_.input_facts(index, deserves_measuring(*origin));
    origin->holder = region.storage;
    if (unplaced) origin->loader = unplaced->loader;
    // `torch.where(mask, x, -inf)` wraps its number in a tensor that no op made.
    if (origin->facts.result.shape.empty() && origin->facts.result.parameter == nullptr &&
        op_.moves && kind != kNaN) {
      origin->source = Source::Literal;
    }
    return origin;
  }

 private:
  const OpInfo& op_;
  Evidence& evidence_;
};

class Attribution {
 public:
  Attribution(const Event& event, Evidence& evidence)
      : event_(event), op_(*event.op), evidence_(evidence), inputs_(op_, evidence) {
    held_.reserve(event.inputs.size());
    for (std::size_t i = 0; i < event.inputs.size(); ++i) {
      held_.push_back(inputs_.trace(i, event.inputs[i], &event.output.region));
      for (const Kind kind : kEachKind) all_.offer(kind, held_.back()[kind]);
    }
  }

  OriginPtr origin_of(Kind kind) {
    OriginPtr inherited = passed_on(kind);
    if (inherited) {
      // A harmless NaN elsewhere in an operand, say a missing label, must not hide a new one.
      if (kind != kNaN || op_.moves || is_prime_suspect(*inherited)) return inherited;
      const auto witness = evidence_.witness(kind);
      if (!witness) return inherited;
      OriginPtr born = computed(kind, infs_at(witness));
      return is_likelier(*born, *inherited) ? born : inherited;
    }
    if ((event_.literals & (kind == kNaN ? Kinds{kNaN} : kInfs)) != 0) return literal(kind);

    const Origins infs = infs_at(op_.moves ? std::nullopt : evidence_.witness(kind));
    const bool has_inf = infs.kinds() != 0 || (event_.literals & kInfs) != 0;
    const bool can_make = op_.moves ? event_.narrows : (kind != kNaN || !op_.tame || has_inf);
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
      for (const Kind kind : kEachKind) {
        if (held_[i][kind] == origins[kind]) fresh &= ~kind;
      }
    }
    return fresh;
  }

 private:
  static bool is_prime_suspect(const Origin& origin) {
    const Origin& blamed = origin.blamed();
    return blamed.source == Source::Computed && (!blamed.site || blamed.site->healthy_steps == 0);
  }

  // Of rival origins, one whose values `where` or `fmax` has left out is not to blame.
  OriginPtr passed_on(Kind kind) const {
    const auto is_rival = [&](const Origins& held) {
      return held[kind] && held[kind] != all_[kind];
    };
    if (std::ranges::none_of(held_, is_rival)) return all_[kind];
    Origins passing;
    for (std::size_t i = 0; i < held_.size(); ++i) {
      if (held_[i][kind] && evidence_.may_pass_on(i, kind)) passing.offer(kind, held_[i][kind]);
    }
    return passing[kind] ? passing[kind] : all_[kind];
  }

  bool is_softmax() const { return contains_any(op_.stem, {"softmax", "attention"}); }

  // An Inf from outside is a mask if healthy steps have had it too, and bad data otherwise. With
  // too few steps to tell, only -inf that meets a softmax is taken for a mask.
  bool is_mask(const Origin& inf) const {
    if (inf.source != Source::Outside) return inf.source == Source::Literal;
    const std::uint32_t healthy = inf.site ? inf.site->healthy_steps.load() : 0;
    const bool undecided = healthy == 1 || inf.context.backward_calls == 0;
    return healthy > 1 || (undecided && inf.kind == kNegInf && is_softmax());
  }

  // The Infs that took part in a result: those at its position if that is known, else all.
  Origins infs_at(const std::optional<std::vector<Kinds>>& witness) const {
    Origins infs;
    for (std::size_t i = 0; i < held_.size(); ++i) {
      for (const Kind kind : {kPosInf, kNegInf}) {
        if (!witness || ((*witness)[i] & kind) != 0) infs.offer(kind, held_[i][kind]);
      }
    }
    // exp(-inf) is 0, and one +inf spoils any softmax row.
    if (op_.stem == "exp" || (infs[kPosInf] && is_softmax())) infs[kNegInf] = nullptr;
    return infs;
  }

  OriginPtr literal(Kind kind) {
    auto origin = make_origin(kind, Source::Literal, &op_, evidence_.context());
    origin->facts = evidence_.facts(false);
    return origin;
  }

  OriginPtr computed(Kind kind, const Origins& infs) {
    auto origin = make_origin(kind, Source::Computed, &op_, evidence_.context());
    origin->cause = infs.best();
    origin->cause_is_mask = origin->cause && is_mask(*origin->cause);
    const bool takes_blame = !origin->cause || origin->cause_is_mask;
    origin->facts = evidence_.facts(takes_blame && deserves_measuring(*origin));
    // Masks are built as the log of zeros and ones, or from finfo.min, which overflows in a sum.
    origin->looks_like_mask =
        kind == kNegInf && std::ranges::any_of(origin->facts.operands, [&](const auto& operand) {
          if (op_.stem == "log")
            return operand.census && operand.census->min == 0.0 && operand.census->max == 1.0;
          return operand.largest > 0 && operand.witness == -operand.largest;
        });
    return origin;
  }

  const Event& event_;
  const OpInfo& op_;
  Evidence& evidence_;
  Inputs inputs_;
  std::vector<Origins> held_;
  Origins all_;
};

}  // namespace

Origins attribute(const Event& event, Evidence& evidence) {
  const Output& output = event.output;
  Origins origins;
  if (output.kinds == 0) {
    replace_marks(output.region, origins);
    return origins;
  }
  Attribution attribution(event, evidence);
  Kinds suspect = 0;
  for (const Kind kind : kEachKind) {
    if ((output.kinds & kind) == 0) continue;
    origins[kind] = attribution.origin_of(kind);
    note_in_use(*origins[kind]);
    const bool is_computed = origins[kind]->blamed().source == Source::Computed;
    if (is_computed || (kind == kNaN && output.in_place)) suspect |= kind;
  }
  suspect &= event.excused ? 0 : attribution.newly_held(origins);
  std::shared_ptr<const Write> write;
  if (suspect != 0 && output.in_place) {
    write =
        std::make_shared<Write>(Write{evidence.context(), event.op, evidence.written_parameter()});
  }
  replace_marks(output.region, origins, suspect, write);
  return origins;
}

Origins origins_on_arrival(const Region& region, Kinds kinds, const OpInfo& reader,
                           Evidence& evidence) {
  return Inputs(reader, evidence).trace(0, {region, kinds}, nullptr);
}

}  // namespace torchblame::detail
