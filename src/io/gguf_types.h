// The facts about GGUF that its reader and its writer share.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "packdot/format.h"
#include "packdot/metadata.h"

namespace packdot::gguf {

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr size_t kMostNameBytes = 63;
inline constexpr size_t kMostRank = 4;

/// Metadata::Value lists its scalars, and then their arrays, in the order of GGUF's value types,
/// but those have the id for "array" in their midst.
inline constexpr uint32_t kScalarKinds = std::variant_size_v<Metadata::Value> / 2;
inline constexpr uint32_t kArrayId = 9;
constexpr uint32_t value_id(uint32_t kind) { return kind < kArrayId ? kind : kind + 1; }

/// Q2_0, PQ2_0 and TQ2_0_G128 all occur under this id.
inline constexpr uint32_t kSharedTernaryId = 42;
/// This key is a number, except that kScaleLastMark in it says that id 42 is TQ2_0_G128.
inline constexpr std::string_view kVersionKey = "general.quantization_version";
inline constexpr std::string_view kScaleLastMark = "TQ2_0_G128";

struct TensorType {
  std::string_view name;
  int block_elements;
  int block_bytes;  ///< 0 if the size does not follow from the shape
  std::optional<Format> format;

  /// Refuses rows that are not whole blocks.
  uint64_t nbytes(std::span<const int64_t> shape) const;
};

TensorType tensor_type(Format format);
/// Knows the types that packdot cannot compute with too, and refuses other ids.
TensorType tensor_type(uint32_t id);

int64_t alignment(const Metadata& metadata);

/// `X.scale` for `X.weight`: the tensor that holds its multiplier, if there is one.
std::string scale_name(std::string_view weight_name);

}  // namespace packdot::gguf
