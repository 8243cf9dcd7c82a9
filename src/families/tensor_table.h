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

  bool in_layer() const { return role > TensorRole::Head; }
  bool of_experts() const { return role >= TensorRole::Router; }
  bool may_have_bias() const {
    return rank == 2 && role != TensorRole::Embedding && role != TensorRole::Router;
  }
};

const RoleInfo& info_of(TensorRole role);
/// For a name such as "blk.3.attn_q.weight". Null for any that the table lacks.
const RoleInfo* role_named(std::string_view tensor);
/// Without its ".weight".
std::string tensor_name(TensorRole role, int layer = -1);

}  // namespace packdot
