#include "anomaly/stacks/trace.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <unordered_map>
#include <vector>

#include "anomaly/base/per_thread.h"
#include "exceptions/shared_state.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

// Unused stacks stay interned, since the next step needs them again, until there are this many.
constexpr std::size_t kSpareFrames = 16384;
constexpr std::size_t kSpareCode = 1024;

std::atomic<FrameSource*> frame_source{nullptr};
std::atomic<std::uint32_t> sweeps{0};
std::atomic<std::uint32_t> module_deaths{0};

std::uint64_t extend_hash(std::uint64_t hash, const RawFrame& frame) {
  const auto word = reinterpret_cast<std::uintptr_t>(frame.position) ^
                    (reinterpret_cast<std::uintptr_t>(frame.module) * 0xff51afd7ed558ccd);
  return (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15;
}

bool module_is_alive(const KeptFrame& frame) {
  return frame.module_witness == nullptr ||
         __atomic_load_n(frame.module_witness, __ATOMIC_RELAXED) == frame.raw.module;
}

using Nodes = std::vector<std::unique_ptr<TraceNode>>;

void drop(const Nodes& nodes) {
  std::vector<KeptFrame> frames;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    frames.push_back(nodes[i]->frame);
    if (i + 1 < nodes.size() && nodes[i + 1]->source == nodes[i]->source) continue;
    nodes[i]->source->drop(std::exchange(frames, {}));
  }
}

}  // namespace

class TraceTree {
 public:
  // Follows `frames` from the outermost, and leaves in it those that are not interned yet.
  Trace find(std::span<const RawFrame>& frames) const {
    TraceNode* node = nullptr;
    for (; !frames.empty(); frames = frames.first(frames.size() - 1)) {
      TraceNode* next = child(node, frames.back());
      if (next == nullptr) break;
      node = next;
    }
    return Trace(node);
  }

  // Two threads may add the same frames at once. The twins are harmless.
  Trace extend(const Trace& known, std::span<const KeptFrame> frames, FrameSource* source) {
    TraceNode* parent = known.node_;
    for (const KeptFrame& frame : frames) {
      auto node = std::make_unique<TraceNode>();
      node->frame = frame;
      node->source = source;
      node->parent = parent;
      node->hash = extend_hash(parent == nullptr ? 0 : parent->hash, frame.raw);
      if (parent != nullptr) {
        ++parent->children;
        node->enclosing_module = parent->enclosing_module;
      }
      if (frame.module_witness != nullptr) node->enclosing_module = node.get();
      ++code_uses_[frame.raw.code];
      parent = node.get();
      nodes_.emplace(parent->hash, std::move(node));
    }
    return Trace(parent);
  }

  bool is_crowded() const {
    return nodes_.size() > frame_limit_ || code_uses_.size() > code_limit_;
  }

  Nodes take_unused() {
    std::vector<TraceNode*> pending;
    for (const auto& [hash, node] : nodes_) {
      if (is_unused(*node)) pending.push_back(node.get());
    }
    Nodes unused;
    while (!pending.empty()) {
      TraceNode* node = pending.back();
      pending.pop_back();
      auto entry = nodes_.equal_range(node->hash).first;
      while (entry->second.get() != node) ++entry;
      unused.push_back(std::move(entry->second));
      nodes_.erase(entry);
      if (--code_uses_[node->frame.raw.code] == 0) code_uses_.erase(node->frame.raw.code);
      if (node->parent == nullptr) continue;
      --node->parent->children;
      if (is_unused(*node->parent)) pending.push_back(node->parent);
    }
    frame_limit_ = (2 * nodes_.size()) + kSpareFrames;
    code_limit_ = (2 * code_uses_.size()) + kSpareCode;
    return unused;
  }

  std::size_t size() const { return nodes_.size(); }

 private:
  static bool is_unused(const TraceNode& node) {
    return node.children == 0 && node.handles.load(std::memory_order_acquire) == 0;
  }

  TraceNode* child(const TraceNode* parent, const RawFrame& frame) const {
    auto [entry, end] =
        nodes_.equal_range(extend_hash(parent == nullptr ? 0 : parent->hash, frame));
    for (; entry != end; ++entry) {
      TraceNode& node = *entry->second;
      if (node.parent == parent && node.frame.raw.position == frame.position &&
          node.frame.raw.module == frame.module && module_is_alive(node.frame)) {
        return &node;
      }
    }
    return nullptr;
  }

  std::unordered_multimap<std::uint64_t, std::unique_ptr<TraceNode>> nodes_;
  std::unordered_map<const void*, std::uint32_t> code_uses_;
  std::size_t frame_limit_ = kSpareFrames;
  std::size_t code_limit_ = kSpareCode;
};

// A thread's recent stacks by their 64-bit hash, so that a known stack takes no lock.
class TraceCache {
 public:
  const Trace* find(std::uint64_t hash) {
    auto& [trace, known_hash, deaths_seen] = slot_for(hash);
    if (known_hash != hash || !trace) return nullptr;
    const std::uint32_t deaths = module_deaths.load(std::memory_order_acquire);
    if (deaths_seen == deaths) return &trace;
    for (const TraceNode* call = trace.node_->enclosing_module; call != nullptr;
         call = call->parent == nullptr ? nullptr : call->parent->enclosing_module) {
      if (!module_is_alive(call->frame)) return nullptr;
    }
    deaths_seen = deaths;
    return &trace;
  }

  void insert(const Trace& trace) {
    if (const std::uint32_t now = sweeps.load(std::memory_order_relaxed); now != sweeps_seen_) {
      sweeps_seen_ = now;
      clear();  // So that the next sweep can free what only this cache holds.
    }
    Pair& pair = pair_for(trace.hash());
    if (pair[0].hash != trace.hash()) std::swap(pair[0], pair[1]);
    pair[0] = {trace, trace.hash(), module_deaths - 1};
  }

  void clear() { std::ranges::fill(pairs_, Pair()); }

 private:
  struct Slot {
    Trace trace;
    std::uint64_t hash = 0;
    std::uint32_t deaths_seen = 0;  // When its modules were last found alive.
  };

  struct alignas(64) Pair : std::array<Slot, 2> {};

  static constexpr int kPairBits = 12;
  Pair& pair_for(std::uint64_t hash) { return pairs_[hash >> (64 - kPairBits)]; }

  Slot& slot_for(std::uint64_t hash) {
    Pair& pair = pair_for(hash);
    return pair[pair[0].hash == hash ? 0 : 1];
  }

  std::array<Pair, std::size_t{1} << kPairBits> pairs_;
  std::uint32_t sweeps_seen_ = 0;
};

namespace {

Trace intern(std::span<const RawFrame> frames, FrameSource& source) {
  Trace trace = Locked<TraceTree>()->find(frames);
  if (frames.empty()) return trace;
  std::vector<KeptFrame> fresh;
  std::transform(frames.rbegin(), frames.rend(), std::back_inserter(fresh),
                 [](const RawFrame& frame) { return KeptFrame{frame}; });
  if (!source.keep(fresh)) return {};
  trace = Locked<TraceTree>()->extend(trace, fresh, &source);
  const bool crowded = Locked<TraceTree>()->is_crowded();
  if (crowded) sweep_traces();
  return trace;
}

[[gnu::noinline, gnu::cold]] Trace intern_and_cache(std::span<const RawFrame> frames,
                                                    FrameSource& source, TraceCache& cache) {
  Trace trace = intern(frames, source);
  cache.insert(trace);
  return trace;
}

}  // namespace

void set_frame_source(FrameSource* source) {
  frame_source = source;
}

void note_module_death() {
  ++module_deaths;
}

bool has_frame_source() {
  return frame_source != nullptr;
}

[[gnu::hot, gnu::flatten]] Trace Trace::capture() {
  FrameSource* source = frame_source.load(std::memory_order_acquire);
  if (source == nullptr) return {};
  std::array<RawFrame, kMaxFrames> buffer;
  const auto frames = std::span<const RawFrame>(buffer).first(source->walk(buffer));
  if (frames.empty()) return {};
  std::uint64_t hash = 0;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    hash = extend_hash(hash, *frame);
  }
  auto& cache = per_thread<TraceCache>();
  if (const Trace* known = cache.find(hash)) return *known;
  return intern_and_cache(frames, *source, cache);
}

Stack Trace::resolve(Naming naming) const {
  if (node_ == nullptr) return {};
  std::vector<KeptFrame> frames;
  for (const TraceNode* node = node_; node != nullptr; node = node->parent) {
    frames.push_back(naming == Naming::LinesOnly ? KeptFrame{node->frame.raw} : node->frame);
  }
  std::ranges::reverse(frames);
  return node_->source->resolve(frames);
}

std::string Trace::sketch() const {
  std::string lines;
  for (const TraceNode* node = node_; node != nullptr; node = node->parent) {
    const std::string line = node->source->sketch(node->frame);
    if (!line.empty()) lines += "  " + printable(line) + "\n";
  }
  return lines;
}

std::size_t sweep_traces() {
  per_thread<TraceCache>().clear();
  ++sweeps;
  const Nodes unused = Locked<TraceTree>()->take_unused();
  drop(unused);
  return Locked<TraceTree>()->size();
}

}  // namespace torchblame::detail
