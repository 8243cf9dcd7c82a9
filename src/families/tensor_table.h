// The one table of a language model's tensors, which drives import, checks and quantising.
#pragma once

#include <string>
#include <string_view>

#include "packdot/model_spec.h"

namespace packdot {

/// What holds for a role in every model.
struct RoleInfo {
  TensorRole role;
  std::string_view name;
  std::string_view hf_name;
  size_t rank;
  bool bare = false;  ///< its names have no ".weight"

  bool in_layer() const { return role > TensorRole::Head; }
  /// An MTP head has it besides a layer's.
  bool of_mtp() const {
    return role >= TensorRole::MtpEmbeddingNorm && role <= TensorRole::MtpOutputNorm;
  }
  bool of_experts() const { return role >= TensorRole::Router; }
  bool is_norm() const { return name.find("norm") != std::string_view::npos; }
  bool is_convolution() const {
    return role == TensorRole::Convolution || role == TensorRole::NgramConvolution;
  }
  /// The errors of a router or an index would change what is chosen, and a convolution is no
  /// product.
  bool stays_exact() const {
    using enum TensorRole;
    return role == Router || role == SharedRouter || role == IndexQuery || role == IndexKey ||
           is_convolution();
  }
  /// A Linear takes it, so it may have a bias or a rotation.
  bool is_projection() const {
    return rank == 2 && role != TensorRole::Embedding && role != TensorRole::LayerEmbeddings &&
           !stays_exact() && !of_experts();
  }
  /// Converters leave the axis of 1 on a shared expert's router, or take it away.
  bool has_rank(size_t stored) const {
    return stored == rank || (role == TensorRole::SharedRouter && stored == 2);
  }
};

const RoleInfo& info_of(TensorRole role);
/// For a name such as "blk.3.attn_q.weight". Null for any that the table lacks, or has bare.
const RoleInfo* role_named(std::string_view tensor);
/// -1 for a tensor outside the layers.
int layer_named(std::string_view tensor);
/// Without its ".weight".
std::string tensor_name(TensorRole role, int layer = -1);
/// With it.
std::string weight_name(TensorRole role, int layer = -1);
/// In transformers' model, without any ".weight".
std::string hf_name_of(const ModelSpec& spec, TensorRole role, int layer);

enum class StreamReader : uint8_t { Mixer, FeedForward, Head };

/// The weights with which one of those reads a StreamsSpec.
struct StreamRoles {
  TensorRole norm;
  TensorRole down;
  TensorRole up;
  std::optional<TensorRole> inject;  ///< the head writes nothing back
  TensorRole down_and_inject = down;
};

StreamRoles stream_roles(StreamReader reader);

/// A table of n-grams is read in place, and takes no device's memory.
inline bool stays_in_file(const ModelSpec& spec, TensorRole role) {
  return spec.ngrams.layer >= 0 && role == TensorRole::LayerEmbeddings;
}

bool is_of_draft_layer(const ModelSpec& spec, std::string_view tensor);

}  // namespace packdot
