// Divides the indexer's work; index_block.h has the arithmetic.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "backends/cpu/index_block.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/sequence.h"
#include "ops/index_tasks.h"

PACKDOT_SIMD_BEGIN

namespace {

/// With about this many queries for each key head, unpacking a block takes a hundredth of the time.
constexpr int64_t kTileQueries = 384;
constexpr int64_t kTaskBlocks = 8;

void run_tasks(const auto& op, Worker& worker) {
  for (const int64_t task : worker.share(count_tasks(op))) run_task(op, task);
}

/// A task is a key head, a tile of tokens and a few blocks. That cuts y into pieces whatever the
/// indices hold, and makes many tasks of a long sequence.
template <Fp4Format kFormat, class Query>
class ScoreTasks {
 public:
  ScoreTasks(const BlockScores& op, Workspace& workspace)
      : op_(op),
        keys_(op.index, op.format),
        tokens_(op.y.cols),
        sharing_(op.q.heads() / op.index.heads),
        blocks_(op.y.rows / op.q.heads()),
        pool_(op.index.pages()),
        tile_tokens_(std::clamp<int64_t>(kTileQueries / sharing_, 1, tokens_)),
        tiles_(ceil_div(tokens_, tile_tokens_)),
        runs_(std::max<int64_t>(ceil_div(blocks_, kTaskBlocks), 1)),
        block_(workspace.own<IndexBlock<kFormat>>(1)),
        queries_(workspace.own<Query>(tile_tokens_ * sharing_)) {}

  void run(Worker& worker) {
    for (const int64_t task : worker.share(op_.index.heads * tiles_ * runs_)) {
      const int64_t key_head = task / runs_ / tiles_;
      const int64_t start = task / runs_ % tiles_ * tile_tokens_;
      const int64_t end = std::min(start + tile_tokens_, tokens_);
      // A thread's tasks are mostly consecutive, and so share their queries.
      const bool unpacked = std::exchange(tile_, task / runs_) == task / runs_;
      for (int64_t token = start; token < end;) {
        const Sequence sequence = sequence_of(op_, token, tokens_);
        const int64_t count = std::min(sequence.end, end) - token;
        const std::span queries(queries_ + (token - start) * sharing_, count * sharing_);
        if (!unpacked) unpack(sequence, key_head, token, queries);
        if (op_.valid && key_head == 0 && task % runs_ == 0) count_blocks(sequence, token, count);
        score(sequence, key_head, task % runs_ * kTaskBlocks, queries);
        token += count;
      }
    }
  }

 private:
  void unpack(const Sequence& sequence, int64_t key_head, int64_t first_token,
              std::span<Query> queries) const {
    for (int64_t q = 0; q < std::ssize(queries); ++q) {
      const int64_t token = first_token + q / sharing_;
      const int64_t head = key_head * sharing_ + q % sharing_;
      queries[q].unpack(op_, token, head);
      queries[q].visible = sequence.visible(token);
      queries[q].scores = blocks_ == 0 ? nullptr : op_.y.row<float>(head * blocks_) + token;
    }
  }

  void count_blocks(const Sequence& sequence, int64_t first_token, int64_t count) const {
    for (int64_t token = first_token; token < first_token + count; ++token) {
      op_.valid.row<int32_t>(0)[token] =
          static_cast<int32_t>(std::min(ceil_div(sequence.visible(token), kBlockTokens), blocks_));
    }
  }

  /// Where the pool has one head of a block, or -1.
  int64_t page_of(const Sequence& sequence, int64_t key_head, int64_t block) const {
    if (block * kBlockTokens >= sequence.keys.length) return -1;
    const int64_t page = sequence.keys.page(op_.ragged.pages, block);
    return page < 0 || page >= pool_ ? -1 : page * op_.index.heads + key_head;
  }

  void score(const Sequence& sequence, int64_t key_head, int64_t first_block,
             std::span<const Query> queries) const {
    for (int64_t block = first_block; block < std::min(first_block + kTaskBlocks, blocks_);
         ++block) {
      const int64_t page = page_of(sequence, key_head, block);
      const int64_t first = block * kBlockTokens;
      const int64_t offset = block * op_.y.stride;
      size_t blind = 0;
      for (; blind < queries.size() && (page < 0 || queries[blind].visible <= first); ++blind) {
        queries[blind].scores[offset] = -HUGE_VALF;
      }
      if (blind == queries.size()) continue;
      const int64_t next = page_of(sequence, key_head, block + 1);
      block_->unpack(keys_, op_.format.layout, page, next < 0 ? page : next);
      block_->score(queries.subspan(blind), first, offset);
    }
  }

  const BlockScores& op_;
  IndexBlocks keys_;
  int64_t tokens_;
  int64_t sharing_;  ///< query heads for each key head
  int64_t blocks_;
  int64_t pool_;  ///< pages in the index
  int64_t tile_tokens_;
  int64_t tiles_;
  int64_t runs_;  ///< of kTaskBlocks blocks
  IndexBlock<kFormat>* block_;
  Query* queries_;
  int64_t tile_ = -1;  ///< the key head and tile that `queries_` holds
};

void with_tasks(const BlockScores& op, Workspace& workspace, const auto& use) {
  const auto of_format = [&]<class Query>() {
    if (op.format.elements == Fp4Format::Mxfp4) {
      use(ScoreTasks<Fp4Format::Mxfp4, Query>(op, workspace));
    } else {
      use(ScoreTasks<Fp4Format::Nvfp4, Query>(op, workspace));
    }
  };
  op.q.fp8 ? of_format.template operator()<Fp8Query>() : of_format.template operator()<Fp4Query>();
}

}  // namespace

void run(const IndexQuantize& op, Worker& worker) { run_tasks(op, worker); }
void run(const IndexAppend& op, Worker& worker) { run_tasks(op, worker); }
void run(const ReorderScales& op, Worker& worker) { run_tasks(op, worker); }

void reserve(const BlockScores& op, Workspace& workspace) {
  with_tasks(op, workspace, [](const auto& /*tasks*/) {});
}

std::string details(const BlockScores& op) {
  return fmt::format("{} in {} products, {} keys to a vector", name_of(op.format.elements),
                     op.q.fp8 ? "f32" : "exact byte", kLanes);
}

void run(const BlockScores& op, Worker& worker, Workspace& workspace) {
  with_tasks(op, workspace, [&](auto tasks) { tasks.run(worker); });
}

PACKDOT_SIMD_END
