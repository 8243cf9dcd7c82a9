#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "io/mixes.h"
#include "packdot/checkpoint.h"
#include "packdot/quantize.h"

namespace packdot {

/// The embedding or the output head.
inline bool is_table(std::string_view name) {
  return name == "token_embd.weight" || name == "output.weight" ||
         name == "per_layer_token_embd.weight";
}

inline bool is_bias(std::string_view name) { return name.ends_with(".bias"); }

/// Whether it is a matrix that takes a model's type. All other tensors become F32.
bool is_quantised(const CheckpointTensor& tensor);

/// What QuantizeOptions::tensor_types gives each tensor. Refuses a rule that matches none.
std::vector<std::optional<Format>> overridden_formats(const Checkpoint& model,
                                                      const std::vector<std::string>& rules);

/// What a type's name says about the format of each tensor in a model.
class Recipe {
 public:
  /// Takes the name of a format or of a mix, in any letter case. `weighted` is that of MixRules.
  explicit Recipe(std::string_view type, QuantizeOptions options = {}, bool weighted = false);

  /// The format of most matrices.
  Format format() const { return format_; }

  /// Whether the type alone gives some matrices another format on purpose.
  bool mixes() const;

  using Producer = std::function<PackedMatrix(const CheckpointTensor& source, Format format)>;
  /// A copy of `source` with the new types and the metadata that goes with them, whose tensors call
  /// `produce` when they are read. The data of the source's tensors is not used. Warns of matrices
  /// that cannot have their type.
  Checkpoint apply(const Checkpoint& source, const Producer& produce) const;

 private:
  bool widens_tables() const;
  Format wanted_for(const CheckpointTensor& tensor, const MixRules& rules) const;

  Format format_;
  const Mix* mix_ = nullptr;
  QuantizeOptions options_;
  bool weighted_;
};

}  // namespace packdot
