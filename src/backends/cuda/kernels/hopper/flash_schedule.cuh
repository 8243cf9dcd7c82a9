// Which tiles a block of flash takes.
//
// Without a causal mask all tiles cost the same, so a last wave that is partly empty wastes much of
// its time. Persistent blocks therefore take the tiles in turn only until under two waves are left.
// Those are laid end to end and cut into equal shares (stream-K), which each block takes from the
// end. A tile that is cut needs no merge: one block begins it first of all and hands its state to
// the next, which finishes it last of all. The result is that of an uncut tile, bit for bit.
//
//   tiles    |  0  0  0  0  |  1  1  1  1  |  2  2  2  2  |  3  3  3  3  |
//   blocks   |  0  0  0  0     0  0 | 1  1    1  1  1  1  |  2  2  2  2  ...
#pragma once

#include "backends/cuda/kernels/hopper/flash.h"
#include "backends/cuda/kernels/packed_tile.cuh"

namespace packdot::cuda {

/// The tile that the block's index names.
template <class Args, int Keys>
class SingleTile {
 public:
  using Tile = TileFor<Args, FlashPlan::kQueries, Keys>;

  struct Shared {};

  PACKDOT_DEVICE SingleTile(const Args& args, Shared& /*shared*/) : tile_(args) {}

  PACKDOT_DEVICE bool empty() const { return tile_.queries <= 0; }
  template <class Body>
  PACKDOT_DEVICE void for_each(Body body) const {
    body(tile_);
  }

 private:
  Tile tile_;
};

template <int Keys>
class EqualShares {
  static constexpr int kQueries = FlashPlan::kQueries;

 public:
  /// Some of a tile's keys.
  struct Tile : QueryTile<kQueries, Keys> {
    bool resumes;
    bool hands_over;
  };

  /// In shared memory, since a tile's sums leave no registers for it.
  struct Shared {
    int rows[2];  ///< the ends of the sequence and of the padding
    int first_entry;
    int keys;
    int own_tiles;  ///< of a head, before those of the padding
    int tiles;
    int stages;   ///< of a tile
    int in_turn;  ///< tiles
    int start;    ///< the block's share of the rest, in stages
    int end;
  };

  /// The block must meet before it goes on.
  PACKDOT_DEVICE EqualShares(const AttentionArgs& args, Shared& plan) : args_(args), plan_(plan) {
    if (threadIdx.x != kWarp) return;
    const Sequence own = args.sequences[0];
    const auto tiles_of = [&](int rows) {
      return (rows * args.heads_per_kv_head + kQueries - 1) / kQueries;
    };
    const int own_tiles = tiles_of(own.end_token);
    const int tiles = own_tiles + tiles_of(args.sequences.tokens - own.end_token);
    const int blocks = gridDim.x, block = blockIdx.x, all = tiles * args.pool.kv_heads;
    const int in_turn = all % blocks == 0 ? all : max(all / blocks - 1, 0) * blocks;
    const int stages = max((own.length + Keys - 1) / Keys, 1), rest = (all - in_turn) * stages;
    const int share = max((rest + blocks - 1) / blocks, stages);
    plan = {.rows = {own.end_token, args.sequences.tokens},
            .first_entry = own.first_entry,
            .keys = own.length,
            .own_tiles = own_tiles,
            .tiles = tiles,
            .stages = stages,
            .in_turn = in_turn,
            .start = in_turn * stages + block * share,
            .end = in_turn * stages + min((block + 1) * share, rest)};
  }

  PACKDOT_DEVICE bool empty() const { return false; }

  template <class Body>
  PACKDOT_DEVICE void for_each(Body body) const {
#pragma unroll 1
    for (int next = blockIdx.x, end = plan_.end; next < plan_.in_turn || plan_.start < end;
         next += gridDim.x) {
      int index = next, first = 0, last = plan_.stages;
      if (next >= plan_.in_turn) {
        index = static_cast<unsigned>(end - 1) / plan_.stages;
        first = max(plan_.start - index * plan_.stages, 0), last = end - index * plan_.stages;
        end -= last - first;
      }
      body(piece(index, first, last));
    }
  }

 private:
  PACKDOT_DEVICE Tile piece(unsigned index, int first_stage, int end_stage) const {
    const int kv_head = index / plan_.tiles, place = index - kv_head * plan_.tiles;
    const bool pads = place >= plan_.own_tiles;
    const int keys = pads ? 0 : plan_.keys;
    const Sequence own = {pads ? plan_.rows[0] : 0, plan_.rows[pads], plan_.first_entry, keys,
                          keys};
    Tile tile = {{args_, 0, own, kv_head, (place - (pads ? plan_.own_tiles : 0)) * kQueries},
                 first_stage > 0,
                 end_stage < plan_.stages};
    tile.first_key = first_stage * Keys;
    tile.end_key = min(end_stage * Keys, keys);
    return tile;
  }

  const AttentionArgs& args_;
  const Shared& plan_;
};

/// A warp's way to the same warp of the next block. That waits only for an earlier block, whose
/// first piece waits for none, so the blocks need not all run at once.
template <int Quads>
class Handover {
  /// Both of its halves are NaNs that no arithmetic makes, so a workspace holds it only from here.
  static constexpr uint64_t kReady = 0xFFA5C3E1'FF96B487;

 public:
  PACKDOT_DEVICE Handover(const PersistentAttentionArgs& args, int from_block, int warp)
      : state_(args.states + (from_block * FlashPlan::kWarps + warp) * Quads * kWarp +
               threadIdx.x % kWarp),
        flag_(args.flags + from_block * FlashPlan::kWarps + warp) {}

  PACKDOT_DEVICE void put(int i, const float4& quad) const { __stcg(state_ + i * kWarp, quad); }
  PACKDOT_DEVICE void publish() const {
    fence();
    __syncwarp();
    if (threadIdx.x % kWarp == 0) *flag_ = kReady;
  }

  PACKDOT_DEVICE void await() const {
    while (*flag_ != kReady) {
    }
    fence();
    __syncwarp();
    if (threadIdx.x % kWarp == 0) *flag_ = 0;
  }
  PACKDOT_DEVICE float4 get(int i) const { return __ldcg(state_ + i * kWarp); }

 private:
  /// Unlike __threadfence, it is not sequentially consistent, which costs more.
  static PACKDOT_DEVICE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

  float4* state_;
  volatile uint64_t* flag_;
};

template <class Args>
inline constexpr bool kIsPersistent = std::is_same_v<Args, PersistentAttentionArgs>;

template <class Args, int Keys>
using ScheduleFor =
    std::conditional_t<kIsPersistent<Args>, EqualShares<Keys>, SingleTile<Args, Keys>>;

}  // namespace packdot::cuda
