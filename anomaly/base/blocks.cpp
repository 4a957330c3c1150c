#include "anomaly/base/blocks.h"

#include <algorithm>

#include "anomaly/base/per_thread.h"
#include "anomaly/base/progress.h"

namespace torchblame::detail {
namespace {

struct ThreadBlocks : Blocks {};

std::atomic<const Blocks* (*)()> find_task_blocks{nullptr};

}  // namespace

Block::Block(Kind kind, std::optional<std::int64_t> index)
    : kind(kind), index(index), opened_at(next_tick()) {
  ++open_count_;
}

void Block::close() {
  if (is_open_.exchange(false)) --open_count_;
}

void open_thread_block(Block::Kind kind, std::optional<std::int64_t> index) {
  per_thread<ThreadBlocks>().push_back(std::make_shared<Block>(kind, index));
}

void close_thread_block(Block::Kind kind) {
  Blocks& blocks = per_thread<ThreadBlocks>();
  const auto latest = std::find_if(blocks.rbegin(), blocks.rend(),
                                   [&](const auto& each) { return each->kind == kind; });
  if (latest != blocks.rend()) blocks.erase(std::next(latest).base());
}

void set_task_blocks(const Blocks* (*find)()) {
  find_task_blocks = find;
}

const Block* innermost_block(Block::Kind kind) {
  const Block* newest = nullptr;
  const auto consider = [&](const Blocks& blocks) {
    for (const auto& block : blocks) {
      if (block->kind != kind || !block->holds_here()) continue;
      if (newest == nullptr || block->opened_at > newest->opened_at) newest = block.get();
    }
  };
  consider(per_thread<ThreadBlocks>());
  const auto find = find_task_blocks.load(std::memory_order_acquire);
  if (const Blocks* of_task = find == nullptr ? nullptr : find()) consider(*of_task);
  return newest;
}

}  // namespace torchblame::detail
