// AddLora, for runs of tokens that share an adapter.
#pragma once

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/kernels/turn.h"
#include "backends/cuda/layout.h"
#include "ops/activation.h"

namespace packdot::cuda {

/// blockIdx.y counts the runs, of which each band of tokens has `runs` at most. A run has one team
/// of `splits` blocks, or several.
struct LoraArgs {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kBandTokens = 64;
  static constexpr int kRunTokens = 8;
  static constexpr int kStripCols = 32;  ///< the outputs that a warp makes at a time
  static constexpr int kMostParts = 8;
  static constexpr int kMostRanks = 1536;  ///< of all parts

  Rows x;
  const float* norm;
  float eps;
  float mean_factor;  ///< 1 / inputs
  Rows product;
  Rows residual;
  Rows y;
  const int32_t* adapters;
  const uint16_t* a;
  const uint16_t* b;
  const std::byte* next_a;  ///< of a later AddLora, to bring into L2
  int next_bytes;           ///< of each adapter in that, or 0
  int adapter_count;
  int tokens;
  int inputs;
  int outputs;  ///< the columns of y
  int rank;
  int parts;
  int ends[kMostParts];
  bool swiglu;
  Activation activation;
  int runs;
  int splits;
  Turn turn;

  /// Of 16 ranks, in all parts.
  constexpr int tiles() const { return static_cast<unsigned>(parts * rank) / kTileRows; }
  constexpr int product_cols() const { return swiglu ? 2 * outputs : outputs; }
  /// What a block sends its team: the sums of the first product, and each token's squares.
  constexpr int quads() const { return tiles() * kWarp + kRunTokens; }
  /// Those of the whole team, and their sums in bf16.
  constexpr int shared_bytes() const { return quads() * (splits * 16 + 8); }
};

/// What a kernel knows of the epilogue, since each instruction after the Linear's end adds to a
/// step. In the first two, the product, any residual and y consist of whole, aligned quads.
enum class LoraForm : uint8_t {
  Plain,   ///< all in F32
  SwiGlu,  ///< in BF16, without a residual
  Any,
};

Kernel<LoraArgs> lora_kernel(LoraForm form);
/// For several `splits`, which are a cluster.
Kernel<LoraArgs> hopper_lora_kernel(LoraForm form);

}  // namespace packdot::cuda
