#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "packdot/checkpoint.h"

namespace packdot {

/// `format`, or a similar one if rows of `cols` are not whole blocks of it.
Format fitted_format(Format format, int64_t cols);

/// What a type's name says about the format of each tensor in a model.
class Recipe {
 public:
  /// Takes a format's name or "q4_k_m", in any letter case.
  explicit Recipe(std::string_view type);

  /// The format of most matrices.
  Format format() const { return format_; }

  using Producer = std::function<PackedMatrix(const CheckpointTensor& source, Format format)>;
  /// A copy of `source` with the new types and the metadata that goes with them, whose tensors call
  /// `produce` when they are read. Only the names and shapes of the source's tensors are used.
  Checkpoint apply(const Checkpoint& source, const Producer& produce,
                   int group = QuantizeOptions().group) const;

 private:
  Format format_ = Format::Q4_K;
  bool mixed_;
};

}  // namespace packdot
