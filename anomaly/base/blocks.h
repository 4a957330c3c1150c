#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

namespace torchblame::detail {

/// One `step` or `ignore`. Closing it only clears a flag, so any thread may do that, in any order.
class Block {
 public:
  enum class Kind : std::uint8_t { Step, Ignore };

  /// A block is open from the start.
  explicit Block(Kind kind, std::optional<std::int64_t> index = std::nullopt);
  ~Block() { close(); }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  void close();
  bool is_open() const { return is_open_.load(std::memory_order_relaxed); }
  /// A block holds only for work on the thread that opened it.
  bool holds_here() const { return is_open() && thread_ == std::this_thread::get_id(); }

  const Kind kind;
  const std::optional<std::int64_t> index;
  const std::uint64_t opened_at;  ///< This is a tick.

  static bool is_any_open() { return open_count_.load(std::memory_order_relaxed) != 0; }

 private:
  static constinit inline std::atomic<int> open_count_{0};
  std::thread::id thread_ = std::this_thread::get_id();
  std::atomic<bool> is_open_{true};
};

/// Blocks come outermost first.
using Blocks = std::vector<std::shared_ptr<Block>>;

/// Opens a block for all that this thread does, as a C++ guard needs it, or closes its latest.
void open_thread_block(Block::Kind kind, std::optional<std::int64_t> index = std::nullopt);
void close_thread_block(Block::Kind kind);

/// Says where the blocks of the running task are found. A language with tasks or greenlets has
/// several on one thread. `find` may return null, and must not wait for any lock.
void set_task_blocks(const Blocks* (*find)());

/// The newest block of a kind that holds here, or null.
[[gnu::noinline]] const Block* innermost_block(Block::Kind kind);

inline std::optional<std::int64_t> current_step() {
  const Block* step = Block::is_any_open() ? innermost_block(Block::Kind::Step) : nullptr;
  return step == nullptr ? std::nullopt : step->index;
}

inline bool is_ignoring() {
  return Block::is_any_open() && innermost_block(Block::Kind::Ignore) != nullptr;
}

}  // namespace torchblame::detail
