#pragma once

#include "packdot/checkpoint.h"
#include "packdot/model_spec.h"
#include "packdot/token.h"

namespace packdot {

/// The table of an NgramSpec. It can be larger than all other weights together, and a token reads a
/// few rows of it, so it stays mapped on the host.
class NgramTable {
 public:
  NgramTable(const Checkpoint& checkpoint, NgramSpec spec);

  /// Fills `out` with the rows of the last tokens of a sequence, as many as it has room for.
  void look_up(std::span<const Token> sequence, std::span<float> out) const;

 private:
  void look_up_last(std::span<const Token> sequence, std::span<float> out) const;

  NgramSpec spec_;
  std::vector<PackedMatrix> parts_;
  std::vector<int64_t> ends_;  ///< of each part's rows
};

}  // namespace packdot
