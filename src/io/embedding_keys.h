// What a model's metadata says of its embeddings.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "packdot/metadata.h"

namespace packdot::embedding_keys {

/// The model was saved without its output head, so its logits mean nothing.
inline constexpr std::string_view kNoHead = "packdot.no_output_head";
inline constexpr const char* kNoHeadRefusal =
    "the model was saved without its output head, so it gives only embeddings";

inline bool has_head(const Metadata& metadata) {
  return !metadata.boolean(kNoHead).value_or(false);
}

inline constexpr const char* kPoolingFile = "1_Pooling/config.json";

/// As GGUF numbers them.
enum PoolingType : uint8_t { kUnstated, kMean, kFirst, kLast };

inline std::string pooling_key(const Metadata& metadata) {
  return metadata.text("general.architecture").value_or("") + ".pooling_type";
}

}  // namespace packdot::embedding_keys
