// Turns the options of a run into its steps, with no device involved.
#pragma once

#include <vector>

#include "packdot/denoiser.h"

namespace packdot::flux {

enum class Tail : uint8_t { None, Store, Add };

/// One evaluation, and the update after it: x += weight · v + previous_weight · v_previous.
struct Step {
  float time;
  int single_blocks;
  Tail tail;
  float weight;
  float previous_weight;
  int done;  ///< steps of the schedule that are behind it
};

struct Plan {
  /// Refuses options that have no meaning for the model.
  Plan(const DenoiserConfig& config, LatentGrid grid, const DenoiseOptions& options);

  /// Refuses a name that StopAfter cannot have.
  void check_stop(const std::string& name) const;

  int double_blocks;
  int single_blocks;
  float guidance;
  int tail_start = 0;
  std::vector<Step> steps;
  /// With its counts of steps and blocks filled in.
  DenoiseReport report;
};

}  // namespace packdot::flux
