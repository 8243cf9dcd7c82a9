// Gated DeltaNet. `delta_step` takes a sequence token by token. A longer one goes in *chunks* on
// the tensor cores: `delta_chunks` works out, for all chunks at once, whatever does not depend on
// the state, and `delta_scan` then carries the state through them.
#pragma once

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/layout.h"
#include "ops/delta_net.h"

namespace packdot::cuda {

inline constexpr int kDeltaWarps = 8;
inline constexpr int kDeltaThreads = kDeltaWarps * kWarp;
inline constexpr int kChunkTokens = kWarp;
/// A shorter sequence is quicker token by token.
inline constexpr int kLeastChunkedTokens = 16;

// Both records lie in global memory as they will in shared memory, where the padding of their rows
// avoids bank conflicts.

/// A chunk's queries and keys of one key head, in f16 and of unit length.
struct ChunkKeys {
  static constexpr int kPitch = kMaxDeltaHeadSize + 8;

  alignas(16) uint16_t parts[2][kChunkTokens][kPitch];
};

/// The rest of a chunk, for one value head. With γ the running sum of g, the token t has
///   δ_t = Σ_j solve[t][j] · (v_j - exp(γ_j) · Sᵀk_j)
///   o_t = exp(γ_t) · Sᵀq_t + Σ_j scores[t][j] · δ_j
/// Neither matrix has an element above 1.
struct ChunkValues {
  static constexpr int kPitch = kMaxDeltaHeadSize + 4;
  static constexpr int kTrianglePitch = kChunkTokens + 8;

  alignas(16) float values[kChunkTokens][kPitch];
  uint16_t solve[kChunkTokens][kTrianglePitch];  ///< these two in f16
  uint16_t scores[kChunkTokens][kTrianglePitch];
  float from_start[kChunkTokens];  ///< the decay up to each token, and after it
  float to_end[kChunkTokens];
};

struct DeltaArgs {
  DeltaShape shape;
  Rows qkv;
  Rows z;
  Rows b;
  Rows a;
  Rows taps;
  const float* rates;
  const float* a_bias;
  Rows norm;
  float eps;
  bool sigmoid_gate;
  Rows y;
  int tokens;
  int sequences;
  const int32_t* query_starts;
  float* states;
  int slots;
  const int32_t* sources;
  const int32_t* targets;
  const int32_t* snapshots;  ///< these two may be null
  const int32_t* snapshot_tokens;
  const int32_t* intermediates;
  int intermediate_rows;
  int64_t intermediate_stride;

  int chunks;  ///< that there is room for; with none, delta_step takes every sequence
  ChunkKeys* chunk_keys;
  ChunkValues* chunk_values;
};

inline constexpr int kScanSharedBytes = 2 * (sizeof(ChunkKeys) + sizeof(ChunkValues));
static_assert(kScanSharedBytes <= kPortableSharedBytes);

/// A block for each head of each sequence.
Kernel<DeltaArgs> delta_step_kernel();
/// A block for each key head of each chunk. These two take only heads of kMaxDeltaHeadSize.
Kernel<DeltaArgs> delta_chunks_kernel();
/// A block for each head of each sequence.
Kernel<DeltaArgs> delta_scan_kernel();

}  // namespace packdot::cuda
