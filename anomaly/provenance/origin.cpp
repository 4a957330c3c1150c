#include "anomaly/provenance/origin.h"

#include <tuple>
#include <unordered_map>
#include <utility>

#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxSites = 8192;

struct Sites {
  std::unordered_map<std::uint64_t, std::shared_ptr<Site>> by_key;
  std::vector<std::shared_ptr<Site>> active;
};

std::atomic<std::uint64_t> next_serial{1};

std::shared_ptr<Site> site_of(const Origin& origin) {
  const Context& context = origin.context;
  const std::uint64_t key = context.live.hash() + (3 * context.node.trace.hash()) +
                            reinterpret_cast<std::uintptr_t>(origin.op) + origin.kind +
                            (static_cast<std::uint64_t>(origin.source) << 56);
  const Locked<Sites> sites;
  if (sites->by_key.size() >= kMaxSites) sites->by_key.clear();
  std::shared_ptr<Site>& site = sites->by_key[key];
  if (!site) site = std::make_shared<Site>();
  return site;
}

int suspicion_rank(const Origin& origin) {
  const bool routine = origin.looks_like_mask || (origin.site && origin.site->healthy_steps > 0);
  switch (origin.source) {
    case Source::Computed:
      return routine ? 2 : 0;
    case Source::Outside:
      return routine ? 4 : 1;
    case Source::Received:
      return 3;
    case Source::Literal:
      break;
  }
  return 5;
}

}  // namespace

Kinds Origins::kinds() const {
  Kinds present = 0;
  for (const Kind kind : kEachKind) {
    if ((*this)[kind]) present |= kind;
  }
  return present;
}

void Origins::offer(Kind kind, const OriginPtr& origin) {
  OriginPtr& held = (*this)[kind];
  if (origin && (!held || is_likelier(*origin, *held))) held = origin;
}

OriginPtr Origins::best(Kinds kinds) const {
  OriginPtr winner;
  for (const Kind kind : kEachKind) {
    const OriginPtr& origin = (*this)[kind];
    if ((kinds & kind) != 0 && origin && (!winner || is_likelier(*origin, *winner)))
      winner = origin;
  }
  return winner;
}

bool is_likelier(const Origin& a, const Origin& b) {
  return std::tuple(suspicion_rank(a.blamed()), a.blamed().serial) <
         std::tuple(suspicion_rank(b.blamed()), b.blamed().serial);
}

std::shared_ptr<Origin> make_origin(Kind kind, Source source, const OpInfo* op, Context context) {
  auto origin = std::make_shared<Origin>();
  origin->kind = kind;
  origin->source = source;
  origin->serial = next_serial.fetch_add(1, std::memory_order_relaxed);
  origin->op = op;
  origin->context = std::move(context);
  if (op != nullptr && (source == Source::Computed || source == Source::Outside)) {
    origin->site = site_of(*origin);
  }
  return origin;
}

OriginPtr with_note(const Origin& origin, std::shared_ptr<const LoaderNote> note) {
  auto copy = std::make_shared<Origin>();
  copy->kind = origin.kind;
  copy->source = origin.source;
  copy->serial = origin.serial;
  copy->op = origin.op;
  copy->context = origin.context;
  copy->facts = origin.facts;
  copy->cause = origin.cause;
  copy->cause_is_mask = origin.cause_is_mask;
  copy->site = origin.site;
  if (origin.cause && !origin.cause_is_mask) copy->cause = with_note(*origin.cause, note);
  copy->loader = std::move(note);
  return copy;
}

void note_in_use(const Origin& origin) {
  const std::shared_ptr<Site>& site = origin.blamed().site;
  if (!site || site->active.load(std::memory_order_relaxed)) return;
  const Locked<Sites> sites;
  if (sites->active.size() < kMaxSites && !site->active.exchange(true)) {
    sites->active.push_back(site);
  }
}

void end_step(bool healthy) {
  const Locked<Sites> sites;
  for (const auto& site : sites->active) {
    site->active = false;
    if (healthy) ++site->healthy_steps;
  }
  sites->active.clear();
}

}  // namespace torchblame::detail
