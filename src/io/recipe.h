#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "packdot/checkpoint.h"
#include "packdot/quantize.h"

namespace packdot {

/// The embedding or the output head.
inline bool is_table(std::string_view name) {
  return name == "token_embd.weight" || name == "output.weight";
}

/// What a type's name says about the format of each tensor in a model.
class Recipe {
 public:
  /// Takes a format's name or "q4_k_m", in any letter case. `pure` is that of QuantizeOptions.
  explicit Recipe(std::string_view type, bool pure = false);

  /// The format of most matrices.
  Format format() const { return format_; }

  /// Whether the type alone gives some matrices another format on purpose.
  bool mixes() const;

  using Producer = std::function<PackedMatrix(const CheckpointTensor& source, Format format)>;
  /// A copy of `source` with the new types and the metadata that goes with them, whose tensors call
  /// `produce` when they are read. The data of the source's tensors is not used. Warns of matrices
  /// that cannot have their type.
  Checkpoint apply(const Checkpoint& source, const Producer& produce,
                   int group = QuantizeOptions().group) const;

 private:
  bool widens_tables() const;

  Format format_ = Format::Q4_K;
  bool mixed_;
  bool pure_;
};

}  // namespace packdot
