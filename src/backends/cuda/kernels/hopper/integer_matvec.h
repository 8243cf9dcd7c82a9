// Hopper's product of 1-bit and ternary weights with up to four tokens.
#pragma once

#include "backends/cuda/kernels/hopper/matvec.h"

namespace packdot::cuda {

/// A *unit* is the columns of a tile whose codes take 1 KiB. Shared memory has a header, each
/// warp's ring of units, the tokens, and the partial sums.
struct IntegerMatvecPlan {
  static constexpr int kTokens = 4;
  static constexpr int kWarps = 16;
  static constexpr int kMostStages = 5;
  static constexpr int kCodeBytes = 1024;
  static constexpr int kUnitBytes = kCodeBytes + 128;
  static constexpr int kRingsAt = 1024;

  int unit_cols;
  int granule;

  constexpr explicit IntegerMatvecPlan(SchemeId id)
      : unit_cols(kCodeBytes * 8 / kTileRows / scheme_of(id).bits),
        granule(scheme_of(id).granule) {}

  static constexpr bool serves(SchemeId id) { return id == SchemeId::Sign || id == SchemeId::Int2; }

  static constexpr int tokens_at(int stages) { return kRingsAt + kWarps * stages * kUnitBytes; }
  /// A token has a row of low bytes, a row of high bytes, and two floats for each granule. The
  /// padding puts the rows of all tokens in different banks.
  static constexpr int row_pitch(int cols) { return cols + 16; }
  constexpr int token_pitch(int cols) const {
    return 2 * row_pitch(cols) + (cols / granule * 8 + 127) / 128 * 128;
  }
  /// A warp leaves sums for each tile that it has units of.
  static constexpr int sums_bytes(int tiles, int tokens) {
    return (tiles + kWarps) * tokens * kTileRows * 4;
  }
};

/// The weights have whole units, and x is in F32 or BF16. `stages` are those of each warp.
Kernel<MatvecArgs> integer_matvec_kernel(SchemeId id);

}  // namespace packdot::cuda
