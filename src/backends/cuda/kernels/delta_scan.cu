// Carries one head's state through the chunks of a sequence. The columns of a state do not depend
// on each other, so each warp keeps 16 of them, as the rows of f32 sums of the MMA. Sums are laid
// out as the next product's operand is, so nothing moves between lanes or warps until the output's
// norm.
//
// The operands are f16. Each column has a power of two of its own, chosen anew for every chunk,
// that keeps them within range.
//
//   cp.async   | chunk n + 1 into the other stage, and n + 2 into L2                          |
//   a warp     | scale | Sᵀk, Sᵀq | δ | o | S += k δᵀ | barrier | norm and gate of four tokens |
#include "backends/cuda/kernels/delta_net.cuh"
#include "backends/cuda/kernels/reader.cuh"

namespace packdot::cuda {
namespace {

class ScanBlock {
  static constexpr int kSize = kMaxDeltaHeadSize;
  static constexpr int kWarpTokens = kChunkTokens / kDeltaWarps;
  /// A sum of the MMA for each token of a chunk: element i of tile n is token 8n + 2t + i % 2 of
  /// column g + 8 · (i / 2), in lane 4g + t.
  using TokenSums = float[kChunkTokens / 8][4];

 public:
  struct Stage {
    ChunkKeys keys;
    ChunkValues rest;  ///< o takes the place of its values
  };
  static_assert(2 * sizeof(Stage) == kScanSharedBytes);

  PACKDOT_DEVICE ScanBlock(const DeltaArgs& args, Stage* stages)
      : args_(args), stages_(stages), rows_(args, sequence_) {}

  PACKDOT_DEVICE void run() {
    if (rows_.chunks() == 0) return;
    const int first = chunks_before();
    const int count = min(rows_.chunks(), args_.chunks - first);
    if (count <= 0) return;
    request(first, stages_[0]);
    const float* source = head_state(args_, args_.sources[sequence_], head_);
    for_each_sum([&](float& own, int at, int) { own = source ? source[at] : 0.0F; });
    const Quad norm = load_floats(args_.norm, 0, own_channel(), 4);
#pragma unroll 1
    for (int chunk = 0; chunk < count; ++chunk) {
      const int token = chunk * kChunkTokens - rows_.lead();
      Quad z[kWarpTokens];
      load_gates(token, z);
      wait_for_copies<0>();
      __syncthreads();
      if (chunk + 1 < count) request(first + chunk + 1, stages_[(chunk + 1) % 2]);
      if (chunk + 2 < count) prefetch(first + chunk + 2);
      advance(stages_[chunk % 2]);
      __syncthreads();
      write(stages_[chunk % 2].rest, token, norm, z);
      if (token + kChunkTokens == rows_.snapshot_tokens)
        store_state(args_.snapshots[sequence_], rows_.snapshot_tokens, source);
    }
    store_state(args_.targets[sequence_], rows_.tokens, source);
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE int column(int half) const { return 16 * warp_ + lane() / 4 + 8 * half; }
  static PACKDOT_DEVICE int token_of(int n, int i) { return 8 * n + lane() % 4 * 2 + i % 2; }

  PACKDOT_DEVICE int chunks_before() const {
    int own = 0;
    for (int s = lane(); s < sequence_; s += kWarp)
      own = min(own + DeltaRows(args_, s).chunks(), args_.chunks);
    return __reduce_add_sync(kAllLanes, own);
  }

  /// Calls `body(record in global memory, its place in a stage)`.
  template <class Body>
  PACKDOT_DEVICE void for_each_record(int64_t chunk, Body body) const {
    const DeltaShape& shape = args_.shape;
    body(args_.chunk_keys[chunk * shape.key_heads + shape.key_head(head_)], offsetof(Stage, keys));
    body(args_.chunk_values[chunk * shape.heads + head_], offsetof(Stage, rest));
  }

  PACKDOT_DEVICE void request(int chunk, Stage& stage) const {
    for_each_record(chunk, [&]<class Record>(const Record& record, size_t place) {
#pragma unroll
      for (int first = 0; first < sizeof(Record); first += 16 * kDeltaThreads) {
        const int at = first + 16 * threadIdx.x;
        copy_async_if(reinterpret_cast<std::byte*>(&stage) + place + at,
                      reinterpret_cast<const std::byte*>(&record) + at, at < sizeof(Record));
      }
    });
    commit_copies();
  }

  PACKDOT_DEVICE void prefetch(int chunk) const {
    for_each_record(chunk, [&]<class Record>(const Record& record, size_t) {
      const int at = 128 * threadIdx.x;
      if (at < sizeof(Record)) prefetch_to_l2(reinterpret_cast<const std::byte*>(&record) + at);
    });
  }

  /// Calls `body(sum, its place in a state, the half of the columns that it is in)`.
  template <class Body>
  PACKDOT_DEVICE void for_each_sum(Body body) {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i)
      body(state_[i / 4][i % 4], token_of(i / 4, i) * kSize + column(i / 2 % 2), i / 2 % 2);
  }

  /// As it is after `tokens`. The target may be the source, so a thread reads before it writes.
  PACKDOT_DEVICE void store_state(int slot, int tokens, const float* source) {
    float* to = head_state(args_, slot, head_);
    if (!to) return;
    const float inverse[2] = {1.0F / scale_[0], 1.0F / scale_[1]};
    for_each_sum([&](float own, int at, int half) { to[at] = own * inverse[half]; });
    if (warp_ >= DeltaShape::kParts) return;
    const DeltaShape& shape = args_.shape;
#pragma unroll 1
    for (int i = 0; i < kDeltaHistory; ++i) {
      const int token = tokens + i - kDeltaHistory;
      store_aligned(
          to + shape.history_at(warp_, i) + own_channel(), DType::F32,
          token < 0 ? load_state_quad(source, shape.history_at(warp_, tokens + i) + own_channel())
                    : load_floats(args_.qkv, rows_.first + token,
                                  shape.channel(head_, warp_) + own_channel(), 4));
    }
  }

  /// Brings the largest of a column's state and values to [8, 16). δ is then below 6,400.
  PACKDOT_DEVICE void rescale(TokenSums& values) {
    constexpr int kOne = 127, kMostShift = 60;
    float largest[2] = {}, ratio[2];
    for_each_sum(
        [&](float own, int, int half) { largest[half] = fmaxf(largest[half], fabsf(own)); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float inverse = fast_reciprocal(scale_[half]);
      float most = largest[half] * inverse;
#pragma unroll
      for (int i = 0; i < kChunkTokens / 4; ++i)
        most = fmaxf(most, fabsf(values[i / 2][2 * half + i % 2]));
      const int exponent = __float_as_int(reduce_lanes<4>(most, Max())) >> 23;
      scale_[half] =
          __int_as_float(kOne + min(max(kOne + 3 - exponent, -kMostShift), kMostShift) << 23);
      ratio[half] = scale_[half] * inverse;
    }
    for_each_sum([&](float& own, int, int half) { own *= ratio[half]; });
#pragma unroll
    for (int i = 0; i < kChunkTokens / 2; ++i) values[i / 4][i % 4] *= scale_[i / 2 % 2];
  }

  /// Two neighbouring tiles of sums, as the operand for their 16 terms.
  static PACKDOT_DEVICE void pack(uint32_t (&a)[4], const float (*tiles)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = pack_f16x2(tiles[i / 2][i % 2 * 2], tiles[i / 2][i % 2 * 2 + 1]);
  }

  /// Adds `a` times the 16 terms from `term` on of the rows from `first` on.
  template <int Pitch>
  static PACKDOT_DEVICE void multiply(TokenSums& sums, const uint32_t (&a)[4],
                                      const uint16_t (&rows)[kChunkTokens][Pitch], int term,
                                      int first = 0) {
#pragma unroll
    for (int row = first; row < kChunkTokens; row += 16) {
      uint32_t b[4];
      load_matrices(b, rows[row + lane() % 8 + lane() / 16 * 8] + term + lane() / 8 % 2 * 8);
      mma_f16(sums[row / 8], a, b[0], b[1]);
      mma_f16(sums[row / 8 + 1], a, b[2], b[3]);
    }
  }

  static PACKDOT_DEVICE void multiply_triangle(
      TokenSums& sums, const TokenSums& terms,
      const uint16_t (&triangle)[kChunkTokens][ChunkValues::kTrianglePitch]) {
#pragma unroll
    for (int term = 0; term < kChunkTokens; term += 16) {
      uint32_t a[4];
      pack(a, terms + term / 8);
      multiply(sums, a, triangle, term, term);
    }
  }

  PACKDOT_DEVICE void advance(Stage& stage) {
    ChunkValues& rest = stage.rest;
    const auto& [queries, keys] = stage.keys.parts;
    const auto for_each_token = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kChunkTokens / 2; ++i) body(i / 4, i % 4, token_of(i / 4, i));
    };
    TokenSums values, by_key = {}, o = {}, delta = {};
    for_each_token([&](int n, int i, int t) { values[n][i] = rest.values[t][column(i / 2)]; });
    rescale(values);
#pragma unroll
    for (int term = 0; term < kSize; term += 16) {
      uint32_t a[4];
      pack(a, state_ + term / 8);
      multiply(by_key, a, keys, term);
      multiply(o, a, queries, term);
    }
    for_each_token([&](int n, int i, int t) {
      values[n][i] = fmaf(-rest.from_start[t], by_key[n][i], values[n][i]);
      o[n][i] *= rest.from_start[t];
    });
    multiply_triangle(delta, values, rest.solve);
    multiply_triangle(o, delta, rest.scores);

    const float decay = rest.from_start[kChunkTokens - 1];
    for_each_sum([&](float& own, int, int) { own *= decay; });
    for_each_token([&](int n, int i, int t) { delta[n][i] *= rest.to_end[t]; });
#pragma unroll
    for (int token = 0; token < kChunkTokens; token += 16) {
      uint32_t a[4];
      pack(a, delta + token / 8);
#pragma unroll
      for (int col = 0; col < kSize; col += 16) {
        uint32_t b[4];
        load_matrices_transposed(b, keys[token + lane() % 16] + col + lane() / 16 * 8);
        mma_f16(state_[col / 8], a, b[0], b[1]);
        mma_f16(state_[col / 8 + 1], a, b[2], b[3]);
      }
    }
    const float inverse[2] = {fast_reciprocal(scale_[0]), fast_reciprocal(scale_[1])};
    for_each_token(
        [&](int n, int i, int t) { rest.values[t][column(i / 2)] = o[n][i] * inverse[i / 2]; });
  }

  PACKDOT_DEVICE void load_gates(int first, Quad (&z)[kWarpTokens]) const {
    with_reader<4>(args_.z, true, [&](auto read) {
#pragma unroll
      for (int i = 0; i < kWarpTokens; ++i) {
        const int token = min(max(first + warp_ * kWarpTokens + i, 0), rows_.tokens - 1);
        z[i] = read(rows_.first + token, head_ * kSize + own_channel(), 4);
      }
    });
  }

  PACKDOT_DEVICE void write(const ChunkValues& rest, int first, const Quad& norm,
                            const Quad (&z)[kWarpTokens]) const {
    Quad y[kWarpTokens];
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      const float* o = rest.values[warp_ * kWarpTokens + i] + own_channel();
      y[i] = gated_output(args_, load_aligned<4>(o, DType::F32), norm, z[i]);
    }
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      if (const int token = first + warp_ * kWarpTokens + i; token >= 0 && token < rows_.tokens)
        store_floats(args_.y, rows_.first + token, head_ * kSize + own_channel(), 4, y[i]);
    }
  }

  const DeltaArgs& args_;
  Stage* stages_;
  int warp_ = warp_index();
  int sequence_ = blockIdx.x / args_.shape.heads;
  int head_ = blockIdx.x % args_.shape.heads;
  DeltaRows rows_;

  float state_[kSize / 8][4];  ///< transposed, and times its column's scale
  float scale_[2] = {1.0F, 1.0F};
};

__global__ void __launch_bounds__(kDeltaThreads, 1)
    delta_scan(const __grid_constant__ DeltaArgs args) {
  extern __shared__ ScanBlock::Stage stages[];
  start_next_kernel();
  wait_for_previous_kernel();
  ScanBlock(args, stages).run();
}

}  // namespace

Kernel<DeltaArgs> delta_scan_kernel() { return make_kernel<DeltaArgs>(delta_scan, "delta_scan"); }

}  // namespace packdot::cuda
