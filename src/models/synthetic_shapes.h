#pragma once

#include "packdot/metadata.h"

namespace packdot {

/// The settings of a published model, for weights that are drawn at random.
struct SyntheticModel {
  Metadata metadata;  ///< without a tokenizer
  int vocabulary = 0;
  bool tied = false;
  bool global_k_is_v = false;
  std::vector<float> rope_freqs;
};

/// With 0 `layers`, it has those of the published model. Refuses an unknown name.
SyntheticModel synthetic_model(std::string_view name, uint32_t layers);

}  // namespace packdot
