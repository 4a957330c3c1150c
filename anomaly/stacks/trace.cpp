#include "anomaly/stacks/trace.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <ranges>
#include <utility>
#include <vector>

#include "anomaly/base/per_thread.h"
#include "anomaly/base/shared_state.h"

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

const void* const* witness_of(const KeptFrame& frame) {
  return __atomic_load_n(&frame.module_witness, __ATOMIC_ACQUIRE);
}

bool module_is_alive(const KeptFrame& frame) {
  const void* const* witness = witness_of(frame);
  return witness == nullptr || __atomic_load_n(witness, __ATOMIC_RELAXED) == frame.raw.module;
}

TraceNode* next_module_call(const TraceNode& call) {
  return call.parent == nullptr ? nullptr : call.parent->enclosing_module;
}

std::uint32_t key_of_call(const void* callers_position, const void* innermost_module) {
  return static_cast<std::uint32_t>(extend_hash(0, {callers_position, nullptr, innermost_module}) >>
                                    32);
}

using Nodes = std::vector<std::unique_ptr<TraceNode>>;

void drop(const Nodes& nodes) {
  std::vector<KeptFrame> frames;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    frames.push_back(nodes[i]->frame);
    if (i + 1 < nodes.size() && nodes[i + 1]->source == nodes[i]->source) continue;
    if (nodes[i]->source != nullptr) nodes[i]->source->drop(frames);
    frames.clear();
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
      if (frame.raw.module != nullptr) node->enclosing_module = node.get();
      ++code_uses_[frame.raw.code];
      parent = node.get();
      newest_[parent->hash] = parent;
      nodes_.push_back(std::move(node));
    }
    return Trace(parent);
  }

  // A placeholder is a node with no source and no code, which `resolve` passes over.
  Trace add_placeholder() {
    auto node = std::make_unique<TraceNode>();
    node->hash = extend_hash(0, {node.get(), nullptr, nullptr});
    ++code_uses_[nullptr];
    Trace trace(node.get());
    nodes_.push_back(std::move(node));
    return trace;
  }

  bool is_crowded() const {
    return nodes_.size() > frame_limit_ || code_uses_.size() > code_limit_;
  }

  Nodes take_unused() {
    Nodes unused;
    // A node is younger than its parent, and so goes first. A placeholder's may wait for the next
    // sweep.
    for (std::unique_ptr<TraceNode>& node : nodes_ | std::views::reverse) {
      if (!is_unused(*node)) continue;
      if (const auto entry = newest_.find(node->hash);
          entry != newest_.end() && entry->second == node.get())
        newest_.erase(entry);
      if (--code_uses_[node->frame.raw.code] == 0) code_uses_.erase(node->frame.raw.code);
      if (node->parent != nullptr) --node->parent->children;
      unused.push_back(std::move(node));
    }
    std::erase(nodes_, nullptr);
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
    const auto entry = newest_.find(extend_hash(parent == nullptr ? 0 : parent->hash, frame));
    if (entry == newest_.end()) return nullptr;
    TraceNode& node = *entry->second;
    const bool matches = node.parent == parent && node.frame.raw.position == frame.position &&
                         node.frame.raw.module == frame.module;
    return matches && module_is_alive(node.frame) ? &node : nullptr;
  }

  Nodes nodes_;  // The nodes come oldest first.
  // Modules that are made on the spot share an address, and only the newest of them can be alive.
  RecordMap<std::uint64_t, TraceNode*> newest_;
  RecordMap<const void*, std::uint32_t> code_uses_;
  std::size_t frame_limit_ = kSpareFrames;
  std::size_t code_limit_ = kSpareCode;
};

// A thread's recent stacks by their 64-bit hash, so that a known stack takes no lock.
class TraceCache {
 public:
  // Returns only a trace whose modules are all held and alive.
  const Trace* find(std::uint64_t hash) {
    Pair& pair = pair_for(hash);
    Slot& slot = pair[pair[0].hash == hash ? 0 : 1];
    if (slot.hash != hash || !slot.trace) return nullptr;
    const std::uint32_t deaths = module_deaths.load(std::memory_order_acquire);
    return slot.deaths_seen == deaths || has_its_modules(slot, deaths) ? &slot.trace : nullptr;
  }

  // Finds or interns a stack that `find` does not know, and finishes it if that may wait.
  [[gnu::noinline, gnu::cold]] Trace::OfNode add(std::span<const RawFrame> frames,
                                                 std::uint64_t hash, FrameSource& source,
                                                 bool may_wait) {
    Trace trace = cached_with_living_modules(hash);
    if (!trace) {
      trace = intern(frames, source);
      insert(trace);
    }
    const bool is_crowded = Locked<TraceTree>()->is_crowded();
    if (!may_wait && source.would_wait())
      return {trace, is_crowded || !unheld_modules(trace).empty()};
    hold_modules(trace, source);
    if (is_crowded) sweep_traces();
    return {std::move(trace)};
  }

  void clear() { std::ranges::fill(pairs_, Pair()); }

 private:
  struct Slot {
    Trace trace;
    std::uint64_t hash = 0;
    std::uint32_t deaths_seen = 0;  // Its modules were all found alive after this many had died.
  };

  struct alignas(64) Pair : std::array<Slot, 2> {};

  // Most threads see few stacks, so the table starts small.
  static constexpr int kFirstBits = 4;
  static constexpr int kLastBits = 12;

  Pair& pair_for(std::uint64_t hash) { return pairs_[hash >> shift_]; }

  [[gnu::noinline]] static bool has_its_modules(Slot& slot, std::uint32_t deaths) {
    for (const TraceNode* call = slot.trace.node_->enclosing_module; call != nullptr;
         call = next_module_call(*call)) {
      if (witness_of(call->frame) == nullptr || !module_is_alive(call->frame)) return false;
    }
    slot.deaths_seen = deaths;
    return true;
  }

  Trace cached_with_living_modules(std::uint64_t hash) {
    for (const Slot& slot : pair_for(hash)) {
      if (slot.hash != hash || !slot.trace) continue;
      const TraceNode* call = slot.trace.node_->enclosing_module;
      while (call != nullptr && module_is_alive(call->frame)) call = next_module_call(*call);
      if (call == nullptr) return slot.trace;
    }
    return {};
  }

  static Trace intern(std::span<const RawFrame> frames, FrameSource& source) {
    const Trace known = Locked<TraceTree>()->find(frames);
    std::vector<KeptFrame> fresh;
    std::transform(frames.rbegin(), frames.rend(), std::back_inserter(fresh),
                   [](const RawFrame& frame) { return KeptFrame{frame}; });
    source.keep(fresh);
    return Locked<TraceTree>()->extend(known, fresh, &source);
  }

  static std::vector<TraceNode*> unheld_modules(const Trace& trace) {
    std::vector<TraceNode*> calls;
    for (TraceNode* call = trace.node_->enclosing_module; call != nullptr;
         call = next_module_call(*call)) {
      if (witness_of(call->frame) == nullptr) calls.push_back(call);
    }
    return calls;
  }

  static void hold_modules(const Trace& running, FrameSource& source) {
    const std::vector<TraceNode*> calls = unheld_modules(running);
    if (calls.empty()) return;
    std::vector<KeptFrame> frames;
    for (const TraceNode* call : calls) frames.push_back({call->frame.raw});
    source.hold_modules(frames);
    std::vector<KeptFrame> surplus;  // Another thread has been quicker with these.
    {
      const Locked<TraceTree> tree;
      for (std::size_t i = 0; i < calls.size(); ++i) {
        KeptFrame& frame = calls[i]->frame;
        if (frame.module_handle != nullptr) {
          surplus.push_back({.module_handle = frames[i].module_handle});
          continue;
        }
        frame.module_handle = frames[i].module_handle;
        __atomic_store_n(&frame.module_witness, frames[i].module_witness, __ATOMIC_RELEASE);
      }
    }
    if (!surplus.empty()) source.drop(surplus);
  }

  void insert(const Trace& trace) {
    if (const std::uint32_t now = sweeps.load(std::memory_order_relaxed); now != sweeps_seen_) {
      sweeps_seen_ = now;
      clear();  // The next sweep can then free what only this cache holds.
    }
    if (const Pair& pair = pair_for(trace.hash());
        pair[1].trace && pair[0].hash != trace.hash() && pair[1].hash != trace.hash())
      grow();
    put({trace, trace.hash(), module_deaths - 1});
  }

  void put(Slot slot) {
    Pair& pair = pair_for(slot.hash);
    if (pair[0].hash != slot.hash) std::swap(pair[0], pair[1]);
    pair[0] = std::move(slot);
  }

  void grow() {
    if (shift_ == 64 - kLastBits) return;
    --shift_;
    for (Pair& pair : std::exchange(pairs_, std::vector<Pair>(2 * pairs_.size()))) {
      for (Slot& slot : pair) {
        if (slot.trace) put(std::move(slot));
      }
    }
  }

  std::vector<Pair> pairs_ = std::vector<Pair>(std::size_t{1} << kFirstBits);
  int shift_ = 64 - kFirstBits;
  std::uint32_t sweeps_seen_ = 0;
};

namespace {

// Visits the frames from the innermost on. A placeholder is no frame.
template <class Visit>
void each_frame(const TraceNode* node, Naming naming, Visit visit) {
  const Locked<TraceTree> tree;
  for (; node != nullptr; node = node->parent) {
    if (node->source == nullptr) continue;
    visit(*node);
    if (naming == Naming::CallOnly && node->source->may_be_blamed(node->frame.raw.code)) return;
  }
}

[[gnu::always_inline]] inline Trace::OfNode trace_of(std::span<const RawFrame> frames,
                                                     FrameSource& source, bool may_wait) {
  std::uint64_t hash = 0;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame)
    hash = extend_hash(hash, *frame);
  auto& cache = per_thread<TraceCache>();
  if (const Trace* known = cache.find(hash)) return {*known};
  return cache.add(frames, hash, source, may_wait);
}

[[gnu::always_inline]] inline Trace::OfNode capture_stack(bool may_wait) {
  FrameSource* source = frame_source.load(std::memory_order_acquire);
  if (source == nullptr) return {};
  std::array<RawFrame, kMaxFrames> buffer;
  const std::optional<std::size_t> count = source->walk(buffer, may_wait);
  if (count.value_or(0) == 0) return {.is_missing = !count};
  return trace_of(std::span(buffer).first(*count), *source, may_wait);
}

}  // namespace

FrameSource* set_frame_source(FrameSource* source) {
  return frame_source.exchange(source);
}

void note_module_death() {
  ++module_deaths;
}

FrameSource* current_frame_source() {
  return frame_source;
}

[[gnu::hot, gnu::flatten]] Trace Trace::capture() {
  return capture_stack(true).trace;
}

[[gnu::hot, gnu::flatten]] Trace::OfNode Trace::capture_for_node() {
  return capture_stack(false);
}

[[gnu::hot, gnu::flatten]] Trace::OfCall Trace::capture_call() {
  FrameSource* source = frame_source.load(std::memory_order_acquire);
  std::array<RawFrame, kMaxFrames> buffer;
  const ShortWalk walk = source == nullptr ? ShortWalk() : source->walk_to_caller(buffer);
  if (walk.count == 0) return {};
  return {trace_of(std::span(buffer).first(walk.count), *source, false),
          key_of_call(buffer[walk.count - 1].position, walk.innermost_module)};
}

[[gnu::hot]] std::optional<bool> Trace::is_running() const {
  if (node_ == nullptr || node_->source == nullptr) return false;
  const std::optional<const void*> position = node_->source->running_position();
  return position ? std::optional(*position == node_->frame.raw.position) : std::nullopt;
}

Trace Trace::placeholder() {
  return Locked<TraceTree>()->add_placeholder();
}

void Trace::fill_placeholder(const Trace& stack) const {
  const Locked<TraceTree> tree;
  if (!stack || node_->parent != nullptr) return;
  node_->parent = stack.node_;
  ++stack.node_->children;
}

std::vector<KeptFrame> Trace::kept_frames(Naming naming) const {
  std::vector<KeptFrame> frames;
  each_frame(node_, naming, [&](const TraceNode& node) {
    frames.push_back(naming == Naming::WithModules ? node.frame : KeptFrame{node.frame.raw});
  });
  std::ranges::reverse(frames);
  return frames;
}

Stack Trace::resolve(Naming naming) const {
  FrameSource* source = nullptr;
  each_frame(node_, Naming::CallOnly, [&](const TraceNode& node) { source = node.source; });
  return source == nullptr ? Stack() : source->resolve(kept_frames(naming));
}

std::uint64_t Trace::hash_of_lines(Naming naming) const {
  std::uint64_t hash = 0;
  each_frame(node_, naming, [&](const TraceNode& node) {
    hash = extend_hash(hash, {node.frame.raw.position, nullptr, nullptr});
  });
  return hash;
}

std::uint32_t Trace::call_key() const {
  const void* position = nullptr;
  const void* module = nullptr;
  each_frame(node_, Naming::CallOnly, [&](const TraceNode& node) {
    position = node.frame.raw.position;
    if (module == nullptr) module = node.frame.raw.module;
  });
  return key_of_call(position, module);
}

const void* Trace::innermost_module() const {
  const TraceNode* call = node_ == nullptr ? nullptr : node_->enclosing_module;
  return call == nullptr ? nullptr : call->frame.raw.module;
}

const void* Trace::living_module() const {
  const TraceNode* call = node_ == nullptr ? nullptr : node_->enclosing_module;
  const bool is_alive =
      call != nullptr && witness_of(call->frame) != nullptr && module_is_alive(call->frame);
  return is_alive ? call->frame.raw.module : nullptr;
}

std::size_t sweep_traces() {
  per_thread<TraceCache>().clear();
  ++sweeps;
  const Nodes unused = Locked<TraceTree>()->take_unused();
  drop(unused);
  return Locked<TraceTree>()->size();
}

}  // namespace torchblame::detail
