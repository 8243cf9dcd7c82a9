// The three ways in which a gemm block's sums become outputs. Warp w of a warpgroup holds its tiles
// w, w + 4, and so on; sums 4i to 4i + 3 of a tile are the MMA's fragment for tokens 8i to 8i + 7.
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/hopper/gemm_jobs.cuh"
#include "backends/cuda/kernels/hopper/ptx.cuh"

namespace packdot::cuda {

template <int WarpTiles>
PACKDOT_DEVICE int tile_of(int warp, int t) {
  return (warp / 4 * WarpTiles + t) * 4 + warp % 4;
}

/// Finishes sums in their registers and leaves them to TMA, so that the next job starts
/// while they drain. A warpgroup stages *boxes* of 32 rows by a *chunk* of tokens.
template <int Tokens, int WarpTiles>
class BulkOutputs {
  static constexpr int kChunk = GemmShape{Tokens, WarpTiles}.chunk_tokens();
  static constexpr int kOctets = kChunk / 8;
  static constexpr int kMatrices = std::min(kOctets, 4);  ///< in one store of 16-bit values
  static constexpr int kOwnScales = (Tokens + kWarpgroup - 1) / kWarpgroup;

 public:
  /// Starts the loads that the outputs need, so that the products hide them.
  PACKDOT_DEVICE BulkOutputs(const GemmArgs& args, const GemmJob& job, int warp)
      : args_(args), job_(job), warp_(warp) {
#pragma unroll
    for (int t = 0; t < WarpTiles; ++t) {
      const int tile = job.first_tile + tile_of<WarpTiles>(warp, t);
      rows_[t] = RowPair(args.epilogue, args.weights.expert(job.expert), tile * 8 + lane() / 4);
    }
#pragma unroll
    for (int i = 0; i < kOwnScales; ++i) {
      const int m = min(job.first_token + member() + i * kWarpgroup, args.tokens - 1);
      token_scales_[i] = args.epilogue.token_scales ? args.epilogue.token_scales[m] : 1.0F;
    }
  }

  /// `boxes` has `room` bytes, and `scales` a float for each token; both are the warpgroup's own.
  template <class Sum>
  PACKDOT_DEVICE void write(const Sum (&sums)[WarpTiles][Tokens / 2], std::byte* boxes, int room,
                            float* scales) const {
    const Epilogue& e = args_.epilogue;
    const int halves = e.swiglu ? 1 : 2;
    const int box_bytes = kChunk * kBoxRows * (e.y.type == DType::F32 ? 4 : 2);
    const int tokens = job_.tokens;
#pragma unroll
    for (int i = 0; i < kOwnScales; ++i) {
      if (const int m = member() + i * kWarpgroup; m < Tokens) scales[m] = token_scales_[i];
    }
    // One copy of this code serves all chunks; only the choice of registers is unrolled.
#pragma unroll 1
    for (int first = 0, used = room; first < tokens; first += kChunk) {
      if (used == room) {
        if (member() == 0) wait_for_stores_to_read();
        sync_warpgroup(warp_);
        used = 0;
      }
      Chunk chunk = {};  // or it would keep its registers from one job to the next
#pragma unroll
      for (int each = 0; each < Tokens; each += kChunk) {
        if (each != first) continue;
        for_each([&](int t, int octet, int i) {
          const Sum* own = &sums[t][each / 2 + 4 * octet + i];
          chunk[t][octet][i] = {static_cast<float>(own[0]), static_cast<float>(own[2])};
        });
        // Without it the compiler would turn the branches into a select for every register.
        asm volatile("");
      }
      // The usual endings get code without a branch.
      if (!e.swiglu) {
        finish(chunk, scales + first, false);
      } else if (e.activation == Activation::Silu) {
        finish(chunk, scales + first, true);
      } else {
        finish(chunk, scales + first, true, e.activation);
      }
      with_constant_type(e.y.type, [&](DType type) { stage(chunk, boxes + used, type, halves); });
      fence_proxy_async();
      sync_warpgroup(warp_);
      if (member() == 0) store(boxes + used, box_bytes, halves, first);
      used += halves * WarpTiles * box_bytes;
    }
  }

  /// Shared memory has to outlast the copies.
  static PACKDOT_DEVICE void drain() {
    if (member() == 0) wait_for_stores_to_read();
  }

 private:
  using Chunk = float2[WarpTiles][kOctets][2];

  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int member() { return threadIdx.x % kWarpgroup; }

  template <class Body>
  static PACKDOT_DEVICE void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kOctets * WarpTiles; ++i) body(i / 2 / kOctets, i / 2 % kOctets, i % 2);
  }

  PACKDOT_DEVICE void finish(Chunk& chunk, const float* scales, bool swiglu,
                             Activation activation = {}) const {
    for_each([&](int t, int octet, int i) {
      const float2 scale = reinterpret_cast<const float2*>(scales)[4 * octet + lane() % 4];
      chunk[t][octet][i] =
          rows_[t].finish(chunk[t][octet][i], i == 0 ? scale.x : scale.y, swiglu, activation);
    });
  }

  /// A box is swizzled over the length of its rows, which keeps these stores free of bank
  /// conflicts.
  PACKDOT_DEVICE void stage(const Chunk& chunk, std::byte* boxes, DType type, int halves) const {
    const int pitch = kBoxRows * (type == DType::F32 ? 4 : 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == halves) break;
      const auto value = [&](int t, int octet, int i) {
        return half == 0 ? chunk[t][octet][i].x : chunk[t][octet][i].y;
      };
      const auto place = [&](int t, int octet, int token, int byte) {
        const int swizzle = token * pitch / 128 % (pitch / 16) * 16;
        return boxes + (token * pitch + (byte ^ swizzle)) +
               ((half * WarpTiles + t) * kChunk + 8 * octet) * pitch;
      };
      for_each([&](int t, int octet, int i) {
        if (type == DType::F32) {
          std::byte* to = place(t, octet, lane() % 4 * 2 + i, warp_ % 4 * 32 + lane() / 4 * 4);
          *reinterpret_cast<float*>(to) = value(t, octet, i);
        } else if (octet % kMatrices == 0 && i == 0) {
          uint32_t pairs[kMatrices];
#pragma unroll
          for (int j = 0; j < kMatrices; ++j)
            pairs[j] = narrow(type, value(t, octet + j, 0), value(t, octet + j, 1));
          store_matrices_transposed(place(t, octet, lane() % (8 * kMatrices), warp_ % 4 * 16),
                                    pairs);
        }
      });
    }
  }

  PACKDOT_DEVICE void store(const std::byte* boxes, int box_bytes, int halves, int first) const {
#pragma unroll 1
    for (int box = 0; box < halves * WarpTiles; ++box, boxes += box_bytes) {
      const int row = job_.first_tile * 8 + (warp_ / 4 * WarpTiles + box % WarpTiles) * kBoxRows;
      store_box(args_.y[box / WarpTiles], row, job_.first_token + first, boxes,
                args_.epilogue.adds);
    }
    commit_stores();
  }

  const GemmArgs& args_;
  GemmJob job_;
  int warp_;
  RowPair rows_[WarpTiles];
  float token_scales_[kOwnScales];
};

/// Stores sums straight from their registers, which suits a run of few tokens. There is no
/// residual.
template <int Tokens>
class DirectOutputs {
 public:
  /// Starts the loads that the outputs need, so that the products hide them.
  PACKDOT_DEVICE DirectOutputs(const GemmArgs& args, const GemmJob& job, int warp)
      : args_(args),
        job_(job),
        lower_((job.first_tile + warp) * 8 + lane() / 4),
        rows_(args.epilogue, args.weights.expert(job.expert), lower_) {
#pragma unroll
    for (int i = 0; i < kOwnScales; ++i) {
      const int m = job.first_token + min(i * kWarp + lane(), job.tokens - 1);
      token_scales_[i] = args.epilogue.token_scales ? args.epilogue.token_scales[m] : 1.0F;
    }
  }

  template <class Sum>
  PACKDOT_DEVICE void write(const Sum (&sums)[1][Tokens / 2]) const {
    const Epilogue e = args_.epilogue.grouped();
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      if (i / 2 * 8 >= job_.tokens) break;
      const int m = i / 2 * 8 + lane() % 4 * 2 + i % 2;
      const float scale = __shfl_sync(kAllLanes, token_scales_[i / 8], m);
      const Sum* own = &sums[0][i / 2 * 4 + i % 2];
      if (m >= job_.tokens || lower_ >= args_.weights.half_rows()) continue;
      rows_.store(e, job_.first_token + m, {static_cast<float>(own[0]), static_cast<float>(own[2])},
                  scale, {});
    }
  }

 private:
  static constexpr int kOwnScales = (Tokens + kWarp - 1) / kWarp;
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  const GemmArgs& args_;
  GemmJob job_;
  int lower_;
  RowPair rows_;
  float token_scales_[kOwnScales];
};

/// Serves any operands, and a cluster that has divided K. Its blocks now divide the tokens: each
/// receives all sums for its share in `inbox`, and adds them in the order of K.
///
/// The inbox takes the place of the ring, so this ends the block.
template <int Tokens, int WarpTiles, class Sum>
PACKDOT_DEVICE void exchange_and_write(const GemmArgs& args, const GemmJob& job, int warp, int rank,
                                       const Sum (&sums)[WarpTiles][Tokens / 2], float4* inbox,
                                       Barrier& delivered) {
  constexpr int kThreads = GemmShape::kWarps * kWarp;
  const int lane = threadIdx.x % kWarp;
  const bool alone = args.splits == 1;
  const int tokens = job.tokens;
  const int octets = (tokens + 7) / 8;
  const int share = (octets + args.splits - 1) / args.splits;
  const auto place = [&](int t, int from, int octet) {
    return inbox + (((warp * WarpTiles + t) * args.splits + from) * share + octet) * kWarp;
  };

  if (threadIdx.x == 0) {
    const int own = alone ? 0 : min(max(octets - rank * share, 0), share);
    delivered.arrive_expecting(own * args.splits * WarpTiles * kThreads * 16);
  }
  alone ? sync_named<kThreads, 1>() : meet_cluster();
  int owner = 0, local = 0;
#pragma unroll
  for (int octet = 0; octet < Tokens / 8; ++octet) {
    if (octet == octets) break;
#pragma unroll
    for (int t = 0; t < WarpTiles; ++t) {
      const auto own = [&](int i) { return static_cast<float>(sums[t][4 * octet + i]); };
      const float4 fragment = {own(0), own(2), own(1), own(3)};
      if (alone) {
        place(t, 0, local)[lane] = fragment;
      } else {
        send(owner, place(t, rank, local) + lane, fragment, delivered);
      }
    }
    if (++local == share) local = 0, ++owner;
  }
  __syncwarp();

  const int first = job.first_token + rank * share * 8;
  const TokenRange range = {first + lane % 4, min(first + share * 8, job.first_token + tokens), 4};
#pragma unroll 1
  for (int t = 0; t < WarpTiles; ++t) {
    const auto sums_of = [&](int m) {
      const auto* from = reinterpret_cast<const float2*>(place(t, 0, (m - first) / 8));
      from += lane / 4 * 8 + (m - first) % 8;
      delivered.wait(0);
      float2 total = {};
#pragma unroll 1
      for (int i = 0; i < args.splits; ++i, from += share * 2 * kWarp) total += *from;
      return total;
    };
    const int tile = job.first_tile + tile_of<WarpTiles>(warp, t);
    write_outputs<4>(args.epilogue, args.weights, tile * 8 + lane / 4, range, sums_of);
  }
  delivered.wait(0);
}

}  // namespace packdot::cuda
