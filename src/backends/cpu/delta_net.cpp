// The delta rule, token by token. The columns of a state do not depend on each other, so a *strip*
// of them stays in the first-level cache while a tile of tokens passes.
#include "ops/delta_net.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"

PACKDOT_SIMD_BEGIN

namespace {

constexpr int kDeltaTile = 16;

/// A tile's operands, and one head's state.
struct DeltaMemory {
  struct Token {
    float parts[DeltaShape::kParts][kMaxDeltaHeadSize];  ///< v becomes o
    float beta;
    float whole_decay;  ///< 0 or 1, as kSlowDecay says
    float rest_of_decay;
    float query_dot_key;
  };

  Token tokens[kDeltaTile];
  float strips[kMaxDeltaHeadSize * kMaxDeltaHeadSize];
  float history[DeltaShape::kParts][kDeltaHistory][kMaxDeltaHeadSize];
};

/// One head of one sequence, in strips of `kVectors`.
template <int kVectors>
class DeltaHead {
  static constexpr int kWidth = kVectors * kLanes;
  using Token = DeltaMemory::Token;

 public:
  DeltaHead(const DeltaNet& op, int head, DeltaMemory& memory)
      : op_(op), shape_(op), size_(shape_.size), head_(head), memory_(memory) {}

  void run(const DeltaSequence& sequence, int64_t s) {
    for_each_vector([&](float* own, int64_t at) {
      store(sequence.source != nullptr ? load(sequence.source + at) : splat(0), own);
    });
    for (int64_t done = 0; done < sequence.tokens;) {
      const int64_t end = done < sequence.snapshot_tokens
                              ? std::min(sequence.snapshot_tokens, sequence.tokens)
                              : sequence.tokens;
      float* const intermediate = DeltaSequence::intermediate(op_, s, done + 1);
      const int tile = done < op_.intermediates.rows ? 1 : kDeltaTile;
      const auto count = static_cast<int>(std::min<int64_t>(end - done, tile));
      for (int t = 0; t < count; ++t) prepare(sequence.first + done + t, memory_.tokens[t]);
      for (int col = 0; col < size_; col += kWidth) {
        for (int t = 0; t < count; ++t) advance(col, memory_.tokens[t]);
      }
      for (int t = 0; t < count; ++t) write(sequence.first + done + t, memory_.tokens[t]);
      done += count;
      if (done == sequence.snapshot_tokens) store_state(sequence.snapshot);
      if (intermediate != nullptr) store_state(intermediate);
    }
    if (sequence.target != nullptr) store_state(sequence.target);
  }

 private:
  /// Calls `body(own copy, place in a state)` in the order of the state.
  HWY_INLINE void for_each_vector(const auto& body) const {
    int64_t at = int64_t{head_} * shape_.head_floats();
    for (int row = 0; row < size_; ++row) {
      for (int col = 0; col < size_; col += kLanes, at += kLanes)
        body(memory_.strips + (col / kWidth * size_ + row) * kWidth + col % kWidth, at);
    }
    for (auto& part : memory_.history) {
      for (float* row : part) {
        for (int col = 0; col < size_; col += kLanes, at += kLanes) body(row + col, at);
      }
    }
  }

  void store_state(float* state) const {
    for_each_vector([&](const float* own, int64_t at) { store(load(own), state + at); });
  }

  /// Returns the sum of the squares.
  float convolve(int64_t m, int part, float* y) const {
    const int first = shape_.channel(head_, part);
    const Row inputs = row_of(op_.qkv, m).slice(first, size_);
    Floats squares = splat(0);
    for (int col = 0; col < size_; col += kLanes) {
      Floats later = inputs.get(col);
      Floats sum = later * load(op_.taps.row<float>(kDeltaHistory) + first + col);
      PACKDOT_UNROLL
      for (int token = kDeltaHistory - 1; token >= 0; --token) {
        float* const kept = memory_.history[part][token] + col;
        const Floats earlier = load(kept);
        store(later, kept);
        later = earlier;
        sum = hn::MulAdd(earlier, load(op_.taps.row<float>(token) + first + col), sum);
      }
      sum = swiglu(sum, splat(1));
      store(sum, y + col);
      squares = hn::MulAdd(sum, sum, squares);
    }
    return sum_of(squares);
  }

  void prepare(int64_t m, Token& token) const {
    auto& [q, k, v] = token.parts;
    const Floats q_factor =
        splat(1 / std::sqrt((convolve(m, DeltaShape::kQuery, q) + kDeltaEps) * size_));
    const Floats k_factor = splat(1 / std::sqrt(convolve(m, DeltaShape::kKey, k) + kDeltaEps));
    convolve(m, DeltaShape::kValue, v);
    Floats products = splat(0);
    for (int col = 0; col < size_; col += kLanes) {
      store(load(q + col) * q_factor, q + col);
      store(load(k + col) * k_factor, k + col);
      products = hn::MulAdd(load(q + col), load(k + col), products);
    }
    token.query_dot_key = sum_of(products);
    token.beta = 1 / (1 + std::exp(-load_float(op_.b.row(m), op_.b.type, head_)));
    const float a = load_float(op_.a.row(m), op_.a.type, head_) + op_.a_bias.row<float>(0)[head_];
    const float g =
        op_.rates.row<float>(0)[head_] * (std::max(a, 0.0F) + std::log1p(std::exp(-std::abs(a))));
    token.whole_decay = g > kSlowDecay ? 1 : 0;
    token.rest_of_decay = g > kSlowDecay ? std::expm1(g) : std::exp(g);
  }

  /// Both products take the old state, which is then read only twice.
  HWY_INLINE void advance(int col, Token& token) const {
    auto& [q, k, v] = token.parts;
    float* const strip = memory_.strips + int64_t{col} * size_;
    Floats by_key[kVectors];
    Floats by_query[kVectors];
    PACKDOT_UNROLL
    for (int i = 0; i < kVectors; ++i) by_key[i] = by_query[i] = splat(0);
    for (int64_t row = 0; row < size_; ++row) {
      PACKDOT_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const Floats state = load(strip + row * kWidth + i * kLanes);
        by_key[i] = hn::MulAdd(state, splat(k[row]), by_key[i]);
        by_query[i] = hn::MulAdd(state, splat(q[row]), by_query[i]);
      }
    }
    const Floats whole = splat(token.whole_decay);
    const Floats rest = splat(token.rest_of_decay);
    Floats delta[kVectors];
    PACKDOT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      float* const value = v + col + i * kLanes;
      delta[i] = splat(token.beta) * hn::NegMulAdd(whole + rest, by_key[i], load(value));
      store(hn::MulAdd(whole + rest, by_query[i], splat(token.query_dot_key) * delta[i]), value);
    }
    for (int64_t row = 0; row < size_; ++row) {
      const Floats key = splat(k[row]);
      PACKDOT_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        float* const at = strip + row * kWidth + i * kLanes;
        const Floats state = load(at);
        store(hn::MulAdd(whole, state, hn::MulAdd(rest, state, key * delta[i])), at);
      }
    }
  }

  void write(int64_t m, Token& token) const {
    const Row o = row_of(token.parts[DeltaShape::kValue], size_);
    normalize(o, op_.norm, o);
    const Row z = row_of(op_.z, m).slice(int64_t{head_} * size_, size_);
    const Row y = row_of(op_.y, m).slice(int64_t{head_} * size_, size_);
    for (int col = 0; col < size_; col += kLanes) {
      const Floats gate = z.get(col);
      y.set(col, times_sigmoid(op_.sigmoid_gate ? splat(1) : gate, gate) * o.get(col));
    }
  }

  const DeltaNet& op_;
  DeltaShape shape_;
  int size_;
  int head_;
  DeltaMemory& memory_;
};

}  // namespace

void reserve(const DeltaNet& /*op*/, Workspace& workspace) { workspace.own<DeltaMemory>(1); }

void run(const DeltaNet& op, Worker& worker, Workspace& workspace) {
  constexpr int kWideStrip = 4;
  DeltaMemory& memory = *workspace.own<DeltaMemory>(1);
  const DeltaShape shape(op);
  const int64_t sequences = op.sources.cols;
  // With the heads outermost, a prompt among decoding sequences is divided among all threads.
  for (const int64_t task : worker.share(shape.heads * sequences)) {
    const auto head = static_cast<int>(task / sequences);
    const DeltaSequence sequence(op, task % sequences);
    if (task % sequences == 0) {
      for (int64_t m = DeltaSequence::start_of(op, sequences); m < op.y.rows; ++m)
        clear(row_of(op.y, m).slice(int64_t{head} * shape.size, shape.size));
    }
    if (sequence.tokens == 0) continue;
    if (shape.size % (kWideStrip * kLanes) == 0) {
      DeltaHead<kWideStrip>(op, head, memory).run(sequence, task % sequences);
    } else {
      DeltaHead<1>(op, head, memory).run(sequence, task % sequences);
    }
  }
}

PACKDOT_SIMD_END
