// An adapter's second product and the epilogue, for a strip of outputs. Lane 4g + t has columns 4g
// to 4g + 3 of tokens 2t and 2t + 1. Loading and using are apart, so that a caller can wait in
// between.
#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/lora.h"

namespace packdot::cuda {

template <LoraForm Form>
class LoraOutputs {
  static constexpr int kStripCols = LoraArgs::kStripCols;
  /// Of the Inputs.
  static constexpr DType kType = Form == LoraForm::SwiGlu ? DType::BF16 : DType::F32;

 public:
  /// In these three, the second half is for the ups of SwiGLU. Four ranks of each of a lane's
  /// columns.
  struct Factors {
    uint2 rows[2][4];
  };
  struct Update {
    Quad sums[2][2];
  };
  /// As they are stored: converting them would wait for them.
  struct Inputs {
    Words<4> product[2][2];
    Words<4> residual[2];
  };

  /// `narrow` has, for each tile of ranks, 16 of them for each token.
  PACKDOT_DEVICE LoraOutputs(const LoraArgs& args, const int* tokens, int count, int adapter,
                             const uint2* narrow)
      : args_(args),
        b_(adapter < 0 ? nullptr : args.b + int64_t{adapter} * args.product_cols() * args.rank),
        narrow_(narrow + lane()),
        count_(count - lane() % 4 * 2),
        tokens_{tokens[min(lane() % 4 * 2, count - 1)],
                tokens[min(lane() % 4 * 2 + 1, count - 1)]} {}

  PACKDOT_DEVICE void prefetch(int first_strip, int step) const {
#pragma unroll 1
    for (int col = first_strip + lane(); col < args_.outputs; col += step) {
      prefetch_to_l2(b_ + col * args_.rank);
      if (swiglu()) prefetch_to_l2(b_ + (args_.outputs + col) * args_.rank);
    }
  }

  PACKDOT_DEVICE Factors load_factors(int strip, int rank = 0) const {
    Factors factors = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int col = strip + lane() / 4 * 4 + i % 4;
      const int row = i / 4 * args_.outputs + col;
      if (b_ != nullptr && col < args_.outputs && (i < 4 || swiglu())) {
        factors.rows[i / 4][i % 4] =
            *reinterpret_cast<const uint2*>(b_ + (row * args_.rank + rank + lane() % 4 * 4));
      }
    }
    return factors;
  }

  PACKDOT_DEVICE Inputs load_inputs(int strip) const {
    Inputs inputs = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = strip + lane() / 4 * 4;
      if (i >= count_ || col >= args_.outputs) continue;
      inputs.product[0][i] = load_quad(args_.product, tokens_[i], col, 0);
      if (swiglu()) inputs.product[1][i] = load_quad(args_.product, tokens_[i], col, args_.outputs);
      if (Form != LoraForm::SwiGlu && args_.residual)
        inputs.residual[i] = load_quad(args_.residual, tokens_[i], col, 0);
    }
    return inputs;
  }

  /// `factors` are those of the first tile of ranks.
  PACKDOT_DEVICE Update update(int strip, Factors factors) const {
    Update update = {};
    for (int rank = 0; b_ != nullptr; factors = load_factors(strip, rank)) {
      multiply(update.sums[0], factors.rows[0], strip, rank);
      if (swiglu()) multiply(update.sums[1], factors.rows[1], args_.outputs + strip, rank);
      if ((rank += kTileRows) == args_.rank) break;
    }
    return update;
  }

  PACKDOT_DEVICE void store(int strip, const Inputs& inputs, const Update& update) const {
    const int col = strip + lane() / 4 * 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i >= count_ || col >= args_.outputs) continue;
      Quad y = plus(update.sums[0][i], inputs.product[0][i]);
      if (swiglu()) {
        const Quad up = plus(update.sums[1][i], inputs.product[1][i]);
#pragma unroll
        for (int j = 0; j < 4; ++j) y.v[j] = activate(args_.activation, y.v[j], up.v[j]);
      }
      if (Form != LoraForm::SwiGlu) y = plus(y, inputs.residual[i]);
      if constexpr (Form != LoraForm::Any) {
        store_aligned(at(args_.y, tokens_[i], col), kType, y);
      } else {
        store_floats(args_.y, tokens_[i], col, args_.outputs - col, y);
      }
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE bool swiglu() const {
    return Form == LoraForm::Any ? args_.swiglu : Form == LoraForm::SwiGlu;
  }
  static PACKDOT_DEVICE std::byte* at(const Rows& rows, int token, int col) {
    return rows.row(token) + col * static_cast<int>(size_of(kType));
  }

  PACKDOT_DEVICE Words<4> load_quad(const Rows& from, int token, int col, int offset) const {
    Words<4> words = {};
    if constexpr (Form == LoraForm::Plain) {
      words = *reinterpret_cast<const Words<4>*>(at(from, token, offset + col));
    } else if constexpr (Form == LoraForm::SwiGlu) {
      const uint2 pairs = *reinterpret_cast<const uint2*>(at(from, token, offset + col));
      words = {pairs.x, pairs.y};
    } else {
      const Quad quad = load_floats(from, token, offset + col, args_.outputs - col);
      memcpy(&words, &quad, sizeof words);
    }
    return words;
  }

  static PACKDOT_DEVICE Quad plus(Quad sum, const Words<4>& words) {
    const Quad more = load_aligned<4>(&words, kType);
#pragma unroll
    for (int j = 0; j < 4; ++j) sum.v[j] += more.v[j];
    return sum;
  }

  /// A strip may lie in several parts, of which each column takes its own.
  PACKDOT_DEVICE void multiply(Quad (&sums)[2], const uint2 (&rows)[4], int strip, int rank) const {
#pragma unroll 1
    for (int part = 0, start = 0; start < strip + kStripCols && part < args_.parts;
         start = args_.ends[part++]) {
      const int end = args_.ends[part];
      if (end <= strip) continue;
      const uint2 own = narrow_[(part * args_.rank + rank) * (kWarp / kTileRows)];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        float update[4] = {};
        mma_bf16(update, {rows[i].x, rows[i + 1].x, rows[i].y, rows[i + 1].y}, own.x, own.y);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int col = strip + lane() / 4 * 4 + i + j / 2;
          if (col >= start && col < end) sums[j % 2].v[i + j / 2] += update[j];
        }
      }
    }
  }

  const LoraArgs& args_;
  const uint16_t* b_;  ///< null without an adapter
  const uint2* narrow_;
  int count_;  ///< of the run's tokens, from this lane's first on
  int tokens_[2];
};

}  // namespace packdot::cuda
