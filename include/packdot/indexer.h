// The data of the FP4 block indexer, whose ops are in packdot/ops.h. docs/sparse-attention.md shows
// how they fit together.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "packdot/export.h"
#include "packdot/tensor.h"

namespace packdot {

inline constexpr int kIndexSize = 128;    ///< elements in an index vector
inline constexpr int kIndexBytes = 64;    ///< two E2M1 codes to a byte, the first in the low bits
inline constexpr int kBlockTokens = 128;  ///< keys in a block, which is one page of an index

enum class Fp4Format : uint8_t {
  Mxfp4,  ///< an E8M0 scale for every 32 elements
  Nvfp4,  ///< an E4M3 scale for every 16
};

/// G, the number of scales in an index vector.
constexpr int scales_per_vector(Fp4Format format) { return format == Fp4Format::Mxfp4 ? 4 : 8; }

/// Where the scales of M rows of H vectors lie.
enum class ScaleLayout : uint8_t {
  Public,  ///< U8 [M, H · G]
  /// U8 [H · ceil(M / 128), 128 · G]. Each row is a tile [G / 4, 32, 4, 4] that holds scale g of
  /// row r at [g / 4, r % 32, r / 32 % 4, g % 4].
  Preordered,
};

/// "mxfp4" or "nvfp4", and "public" or "preordered_mma". Parsing ignores letter case.
PACKDOT_API std::string_view name_of(Fp4Format format);
PACKDOT_API std::string_view name_of(ScaleLayout layout);
PACKDOT_API Fp4Format parse_fp4_format(std::string_view name);
PACKDOT_API ScaleLayout parse_scale_layout(std::string_view name);

struct IndexFormat {
  Fp4Format elements = Fp4Format::Nvfp4;
  ScaleLayout layout = ScaleLayout::Public;
};

/// M rows of H index vectors. Both tensors are contiguous. The codes and preordered scales are
/// aligned to 16 bytes, and public scales to 4.
struct IndexVectors {
  Tensor codes;  ///< U8 [M, H · 64]
  Tensor scales;
  /// Just for the queries of BlockScores: the codes are E4M3, U8 [M, H · 128], and have no scales.
  bool fp8 = false;

  int64_t heads() const { return codes.cols / (fp8 ? kIndexSize : kIndexBytes); }
};

/// A pool of index keys, with one vector to a row: head h of token t in page p is row
/// (p · heads + h) · 128 + t. Rows that hold no token may hold anything, NaN scales included.
struct IndexPages {
  IndexVectors keys;
  int heads = 1;
  /// In place of `keys`, as vLLM keeps them: U8 [pages · heads, 128 · (64 + G)], in rows that are
  /// aligned to 16 bytes. A row has the codes of a block, and then its scales.
  Tensor joined;

  bool is_joined() const { return joined.cols > 0; }
  int64_t pages() const {
    return (is_joined() ? joined.rows : keys.codes.rows / kBlockTokens) / heads;
  }
};

struct ScalesShape {
  int64_t rows;
  int64_t cols;
};

/// The shape of the scales that go with `rows` rows of `heads` vectors.
PACKDOT_API ScalesShape scales_shape(const IndexFormat& format, int64_t rows, int64_t heads);

/// The usual tensor scale for nvfp4, which gives the largest of `values` the largest scale.
PACKDOT_API float nvfp4_tensor_scale(std::span<const float> values);

/// A host copy of the indices of a BlockScores, or of an Attention on RaggedPages.
struct HostBatch {
  std::span<const int32_t> query_starts;
  std::span<const int32_t> key_starts;
  std::span<const int32_t> page_starts;
  std::span<const int32_t> pages;
  int64_t queries = 0;       ///< rows of q
  int64_t pool_pages = 0;    ///< pages in the pool
  int64_t most_queries = 0;  ///< in one sequence
  int64_t most_keys = 0;
  int page_tokens = kBlockTokens;
  /// What a refusal calls the four arrays.
  std::array<std::string_view, 4> names = {"query_starts", "key_starts", "page_starts", "pages"};
};

/// Throws if a total decreases, or a sequence is above its bounds, has too few pages or names one
/// outside the pool. The ops are safe without this, but take such keys to be absent.
PACKDOT_API void check_batch(const HostBatch& batch);

}  // namespace packdot
