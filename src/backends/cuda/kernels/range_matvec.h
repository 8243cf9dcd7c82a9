// The product for up to four tokens on any GPU, and on Hopper for 1-bit and ternary weights.
#pragma once

#include <bit>

#include "backends/cuda/kernels/linear.h"
#include "backends/cuda/kernels/turn.h"

namespace packdot::cuda {

/// Some of the next product's weights. Where launches do not overlap, memory would idle from the
/// end of one kernel to the first requests of the next, so each warp brings a share of them into
/// L2.
struct Lookahead {
  static constexpr int kLine = 128;

  const std::byte* first = nullptr;
  int64_t pitch = 0;  ///< from one warp's share to the next
  int bytes = 0;      ///< of each
};

struct MatvecArgs {
  /// Up to this many tokens, every block can afford to normalise and round them for itself.
  static constexpr int kRawTokens = 4;

  TiledMatrix weights;  ///< of whole slabs
  Rows x;               ///< aligned; in the scheme's Operand, or up to kRawTokens in F32
  const float* norm;    ///< aligned, or null; only with F32 activations
  float eps;
  int tokens;
  int stages;
  Turn turn;
  Epilogue epilogue;
  Lookahead ahead;  ///< not on Hopper
};

/// A *unit* is the columns of a tile whose codes take about 1 KiB. Shared memory has a header, each
/// warp's ring of units, the tokens, and the partial sums.
struct RangePlan {
  static constexpr int kTokens = MatvecArgs::kRawTokens;
  static constexpr int kWarps = 16;
  static constexpr int kMostStages = 5;
  /// With cp.async, more would only make the first unit arrive later.
  static constexpr int kMostAsyncStages = 3;
  static constexpr int kRingsAt = 1024;

  bool integers;  ///< whether it uses the integer tensor cores
  int granule;
  StagedTile unit;

  constexpr RangePlan(SchemeId id, bool in_integers)
      : integers(in_integers),
        granule(scheme_of(id).granule),
        unit(scheme_of(id), unit_cols(scheme_of(id).bits, in_integers)) {}

  static constexpr bool has_integers(SchemeId id) {
    return id == SchemeId::Sign || id == SchemeId::Int2;
  }

  constexpr int units(int cols) const { return (cols + unit.cols - 1) / unit.cols; }
  constexpr int tokens_at(int stages) const { return kRingsAt + kWarps * stages * unit.bytes(); }
  /// In integers, a token has a row of low bytes, a row of high bytes, and two floats for each
  /// granule. The padding puts the rows of all tokens in different banks.
  static constexpr int row_pitch(int cols) { return cols + 16; }
  constexpr int token_pitch(int cols) const {
    if (!integers) return 2 * units(cols) * unit.cols + 16;
    return 2 * row_pitch(cols) + (cols / granule * 8 + 127) / 128 * 128;
  }
  /// A warp leaves sums for each tile that it has units of.
  static constexpr int sums_bytes(int tiles, int tokens) {
    return (tiles + kWarps) * tokens * kTileRows * 4;
  }

 private:
  static constexpr int unit_cols(int bits, bool in_integers) {
    const auto cols = static_cast<int>(std::bit_floor(768U / bits));
    return in_integers ? cols : std::clamp(cols, kSlab, kSuperGroup);
  }
};

/// In integers, the weights have whole units, and x is in F32 or BF16. `stages` are those of each
/// warp. This one copies by TMA.
Kernel<MatvecArgs> hopper_integer_matvec_kernel(SchemeId id);

}  // namespace packdot::cuda
