// Brings a token's queries into shared memory. With a step, it rotates them and appends the token.
#pragma once

#include "backends/cuda/kernels/page_products.cuh"
#include "backends/cuda/kernels/page_walk.cuh"
#include "backends/cuda/kernels/rope.cuh"

namespace packdot::cuda {

/// For each pool, the queries in the order, and the rotation, of its keys.
template <int HeadSize, DType Type>
struct TokenQueries {
  static constexpr int kOwn = HeadSize / kWarp;  ///< neighbouring elements that a lane prepares

  StepTerms operands[2][HeadSize / 16];
  float to_log2[2][TokenPlan::kQueries];

  /// Every warp of the block calls it, with `HeadSize` floats of its own as `spare`.
  PACKDOT_DEVICE void load(const TokenArgs& args, const TokenTile& tile, float* spare) {
    const StepPrologue& step = args.step;
    const int size = args.attention.pool.head_size;
    const int col = threadIdx.x % kWarp * kOwn;
    const int warp = warp_index(), warps = blockDim.x / kWarp;
    // The first warps have the most pages, so the last take the real queries.
    for (int query = warps - 1 - warp; query < TokenPlan::kQueries; query += warps) {
      const int head = tile.first_head + query;
      const int count = query < tile.queries ? size - col : 0;
      if (step.slots != nullptr && query < tile.queries) {
        const Rows turned = {reinterpret_cast<std::byte*>(spare)};
        __syncwarp();
        turn_head(step.rope, step.rope.q, tile.token, head, turned);
        __syncwarp();
        place(args, query, load_floats<kOwn>(turned, 0, col, count));
      } else {
        place(args, query,
              load_floats<kOwn>(args.attention.q, tile.token, int64_t{head} * size + col, count));
      }
    }
    if (step.slots != nullptr && tile.split == args.attention.splits - 1) {
      if (warp == 0) append(args, tile, true);
      if (warp == min(1, warps - 1)) append(args, tile, false);
    }
  }

 private:
  static PACKDOT_DEVICE void turn_head(const RopeArgs& rope, const RotatedHeads& heads, int token,
                                       int head, const Rows& to) {
    const std::byte* from = heads.values.row(token) + int64_t{8} * rope.pairs * head;
    const auto position = static_cast<float>(rope.positions[token]);
    RopePair pairs[kOwn / 2];
    float frequencies[kOwn / 2] = {};
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < kOwn / 2; ++i) {
      if (const int j = threadIdx.x % kWarp + i * kWarp; j < rope.pairs) {
        pairs[i] = RopePair::load(rope, j, from, DType::F32, heads.norm_weight.data, DType::F32);
        frequencies[i] = rope.frequencies[j];
      }
    }
    for (const RopePair& pair : pairs) squares += pair.squares();
    const float factor = rope.magnitude * norm_factor(rope, heads, squares);
    const auto stored = [&](float value) {
      return to.type == DType::F16 ? nan_beyond_f16(value) : value;
    };
#pragma unroll
    for (int i = 0; i < kOwn / 2; ++i) {
      if (const int j = threadIdx.x % kWarp + i * kWarp; j < rope.pairs) {
        const float2 turned = pairs[i].turned(RopePair::turn(position, frequencies[i]), factor);
        store_element(to, 0, RopePair::cols(rope, j).x, stored(turned.x));
        store_element(to, 0, RopePair::cols(rope, j).y, stored(turned.y));
      }
    }
  }

  static PACKDOT_DEVICE void append(const TokenArgs& args, const TokenTile& tile, bool key) {
    const PagePool& pool = args.attention.pool;
    const StepPrologue& step = args.step;
    const int slot = step.slots[tile.token];
    const KeyRows rows = pool.rows(slot >> pool.page_shift, tile.kv_head, slot, 1);
    if (rows.count == 0) return;
    if (key) {
      return turn_head(step.rope, step.rope.k, tile.token, tile.kv_head,
                       {pool.keys.row(rows.first), 0, DType::F16});
    }
    const int col = threadIdx.x % kWarp * kOwn, count = pool.head_size - col;
    auto v =
        load_floats<kOwn>(step.v.values, tile.token, tile.kv_head * pool.head_size + col, count);
    if (step.v.norm_weight) {
      const auto weight = load_floats<kOwn>(step.v.norm_weight, 0, col, count);
      float squares = 0.0F;
      for (const float each : v.v) squares = fmaf(each, each, squares);
      const float factor = norm_factor(step.rope, step.v, squares);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) v.v[i] *= factor * weight.v[i];
    }
    store_floats(pool.values, rows.first, col, count, cacheable(v));
  }

  PACKDOT_DEVICE void place(const TokenArgs& args, int query, const Floats<kOwn>& values) {
#pragma unroll
    for (int source = 0; source < 2; ++source) {
      if (args.sources[source].pages == 0) continue;
      const PageReading& keys = args.sources[source].keys.reading;
      Floats<kOwn> q = values;
      if (keys.rotated != 0) {
        rotate_groups<kOwn, 1>(keys.rotated, [&](int i) -> float& { return q.v[i]; });
      }
      float largest = 0.0F;
      for (const float v : q.v) largest = fmaxf(largest, fabsf(v));
      const QueryScale scale(
          __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest))),
          args.attention.scale);
      if (threadIdx.x % kWarp == 0) to_log2[source][query] = scale.to_log2 * keys.gain();
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int col = threadIdx.x % kWarp * kOwn + i;
        const int at = keys.per_channel || keys.codes == PageCodes::LowRank
                           ? place_across(query, col)
                           : place_along<HeadSize>(query, col);
        reinterpret_cast<uint16_t*>(operands[source])[at] =
            narrow(Type, q.v[i] * scale.factor, 0.0F);
      }
    }
  }
};

}  // namespace packdot::cuda
