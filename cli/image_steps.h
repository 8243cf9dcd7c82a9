#pragma once

#include <string>
#include <vector>

#include "arguments.h"
#include "packdot/denoiser.h"

namespace packdot::cli {

/// The options of `image` that say which steps run, and how.
class StepArguments {
 public:
  explicit StepArguments(Arguments& arguments);
  StepArguments(const StepArguments&) = delete;
  StepArguments& operator=(const StepArguments&) = delete;

  DenoiseOptions options(const Arguments& arguments, bool given_noise);

 private:
  DenoiseOptions options_;
  bool ab2_ = false;
  float beta_ = 0.5F;
  std::vector<int> skip_;
  std::vector<int> tail_delta_;
  int double_blocks_ = 0;
  int single_blocks_ = 0;
  std::string only_;
};

}  // namespace packdot::cli
