#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "anomaly/base/record_memory.h"
#include "exceptions/report/frames.h"
#include "exceptions/report/process_record.h"

namespace torchblame::detail {

/// A stack keeps its innermost frames only, so that depth costs nothing past this.
inline constexpr std::size_t kMaxFrames = 128;

/// A frame of the running thread, as addresses that only its source can interpret.
struct RawFrame {
  const void* position;  ///< The instruction: unique among all frames whose code is alive.
  const void* code;
  const void* module;  ///< The module being called, or null.
};

/// A frame that outlives its call.
struct KeptFrame {
  RawFrame raw{};
  /// These two are null until the source has taken hold of the module, which may be never.
  void* module_handle = nullptr;
  /// The witness points to `raw.module` while that module lives. The address may be used again
  /// afterwards.
  const void* const* module_witness = nullptr;
};

/// How far a walk to the caller has gone. Its frames have no modules.
struct ShortWalk {
  std::size_t count = 0;
  const void* innermost_module = nullptr;
};

/// The frames that can be blamed, outermost first.
using Sketch = std::vector<RecordedFrame>;

struct ThreadSketch {
  Sketch frames;
  std::optional<std::int64_t> dataset_index;
  bool is_in_c10d = false;
};

/// Where stacks come from: the Python interpreter, or the native unwinder.
///
/// torch may hold a mutex while it makes a node, and the holder of the GIL may be waiting for that.
/// So only the functions that say so may wait for the GIL, and none of them is called for a node.
class FrameSource {
 public:
  virtual ~FrameSource() = default;
  /// True if this thread could be made to wait by the functions that may.
  virtual bool would_wait() { return false; }
  /// Writes this thread's frames, innermost first, and returns their number. If it would have to
  /// wait and may not, it returns nothing.
  virtual std::optional<std::size_t> walk(std::span<RawFrame, kMaxFrames> frames,
                                          bool may_wait) = 0;
  /// Does the same as far as the first frame that may be blamed, and never waits. A source for
  /// which that is too slow to be done for each op writes none.
  virtual ShortWalk walk_to_caller(std::span<RawFrame, kMaxFrames> /*frames*/) { return {}; }

  /// True for code at which `walk_to_caller` stops. It never waits.
  virtual bool may_be_blamed(const void* /*code*/) { return true; }
  /// The position of this thread's innermost frame, if that can be had for much less than a walk.
  virtual std::optional<const void*> running_position() { return std::nullopt; }
  /// Makes the code of frames that were just walked outlive their calls.
  virtual void keep(std::span<const KeptFrame> frames) = 0;
  /// Takes hold of the modules of frames that are running, weakly. It may wait.
  virtual void hold_modules(std::span<KeptFrame> /*frames*/) {}
  /// Dropping frames may wait.
  virtual void drop(std::span<const KeptFrame> frames) = 0;
  /// Looks up files, lines and names, outermost first. It may wait, and runs only after a failure.
  virtual Stack resolve(std::span<const KeptFrame> frames) = 0;
  /// Describes one of `frames`, which come innermost first, with no lock and no allocation. The
  /// result is false for one that is not shown.
  virtual bool sketch(std::span<const RawFrame> /*frames*/, std::size_t /*which*/,
                      RecordedFrame& /*into*/) {
    return false;
  }
  /// The handle by which `look_at_thread` finds the calling thread, or null.
  virtual const void* own_thread() { return nullptr; }
  /// Reads another thread, which may be running or gone. It takes no lock, and never waits.
  virtual ThreadSketch look_at_thread(const void* /*thread*/) { return {}; }
};

/// The result is the source that was set before.
FrameSource* set_frame_source(FrameSource* source);
FrameSource* current_frame_source();

/// A source calls this once a module's witness has been cleared, before its address is reused.
void note_module_death();

/// One frame in the tree of all stacks.
struct TraceNode : InRecordMemory {
  KeptFrame frame;
  FrameSource* source = nullptr;
  TraceNode* parent = nullptr;
  /// This is the node itself or its nearest ancestor that calls a module.
  TraceNode* enclosing_module = nullptr;
  std::uint64_t hash = 0;  ///< Of the whole stack.
  std::atomic<std::uint32_t> handles{0};
  std::uint32_t children = 0;
  std::atomic<std::uint32_t> recorded_line{0};  ///< `record/lines.cpp` keeps its answer here.
};

/// To name a module may take a search of the heap for its owner.
enum class Naming : std::uint8_t {
  WithModules,
  LinesOnly,
  CallOnly,  ///< Only the lines as far out as the one that has called torch are wanted.
};

/// A counted handle to an interned stack.
class Trace {
 public:
  Trace() = default;
  Trace(const Trace& other) : Trace(other.node_) {}
  Trace(Trace&& other) noexcept : node_(std::exchange(other.node_, nullptr)) {}
  Trace& operator=(Trace other) noexcept {
    std::swap(node_, other.node_);
    return *this;
  }
  ~Trace() {
    if (node_ != nullptr) node_->handles.fetch_sub(1, std::memory_order_release);
  }

  /// This thread's stack. It is empty if there are no frames.
  static Trace capture();

  struct OfNode;
  /// The same without waiting for the GIL.
  static OfNode capture_for_node();

  struct OfCall;
  /// Only the innermost frames, as far as the line that has called torch. It names no module, and
  /// never waits.
  static OfCall capture_call();

  /// A trace that has no frames until it is given those of `stack`.
  static Trace placeholder();
  void fill_placeholder(const Trace& stack) const;

  /// A plain record holds a stack as a bare pointer, which counts as a handle until it is adopted.
  TraceNode* release() && { return std::exchange(node_, nullptr); }
  static Trace adopt(TraceNode* node) {
    Trace trace;
    trace.node_ = node;
    return trace;
  }
  /// This pointer is no handle, and is valid only while there is one.
  TraceNode* node() const { return node_; }
  static Trace share(TraceNode* node) { return Trace(node); }

  /// True if this thread's innermost frame is at the instruction at which this stack ends. There is
  /// no answer if only a walk could tell.
  std::optional<bool> is_running() const;

  explicit operator bool() const { return node_ != nullptr; }
  bool operator==(const Trace&) const = default;
  std::uint64_t hash() const { return node_ == nullptr ? 0 : node_->hash; }
  /// Unlike `hash`, this is the same for all modules that run the same lines.
  std::uint64_t hash_of_lines(Naming naming = Naming::LinesOnly) const;
  /// Gives the `OfCall::key` that belongs to a whole stack.
  std::uint32_t call_key() const;
  /// The address of the innermost module being called, or null. It can only be compared.
  const void* innermost_module() const;
  /// The same if that module is known to be alive.
  const void* living_module() const;

  /// The frames come outermost first, and are valid while this handle is.
  std::vector<KeptFrame> kept_frames(Naming naming = Naming::WithModules) const;
  Stack resolve(Naming naming = Naming::WithModules) const;

 private:
  friend class TraceCache;
  friend class TraceTree;
  explicit Trace(TraceNode* node) : node_(node) {
    if (node_ != nullptr) node_->handles.fetch_add(1, std::memory_order_relaxed);
  }

  TraceNode* node_ = nullptr;
};

struct Trace::OfNode {
  Trace trace;
  bool needs_capture = false;  ///< Its modules have no names until this stack is captured in full.
  bool is_missing = false;     ///< Not even the frames could be had without waiting.
};

struct Trace::OfCall : OfNode {
  /// The key is the same for all ops of one call of a function or of a layer.
  std::uint32_t key = 0;
};

/// Frees the stacks that no handle uses, with their code. Returns the number of frames left.
std::size_t sweep_traces();

}  // namespace torchblame::detail
