#include "image_steps.h"

#include <fmt/format.h>

#include <random>

namespace packdot::cli {
namespace {

std::optional<LateBlocks> late_blocks(std::string_view option, const std::vector<int>& numbers) {
  if (numbers.empty()) return std::nullopt;
  if (numbers.size() != 2) throw UsageError(fmt::format("{} takes STEP,BLOCK", option));
  return LateBlocks{numbers[0], numbers[1]};
}

Extent extent_of(const std::string& only) {
  if (only == "setup") return Extent::Setup;
  if (only == "text") return Extent::Text;
  return only == "warm-up" ? Extent::WarmUp : Extent::Whole;
}

}  // namespace

StepArguments::StepArguments(Arguments& arguments) {
  const Option& steps =
      arguments
          .add("--steps", &options_.steps, "Denoising steps (default: 4, or 50 for the base model)")
          .range(1);
  arguments.add("--seed", &options_.seed, "Makes the noise repeatable (default: random)");
  arguments.add("--times", &options_.times, "In place of --steps: falling times, as in 1,0.8,0")
      .excludes(steps);
  arguments.add("--guidance", &options_.guidance,
                "Classifier-free guidance (default: 1, or 4 for the base model)");
  arguments.add("--reuse", &options_.reuse_period, "Evaluate the model only at every Nth step")
      .range(1);
  arguments.add("--ab2", &ab2_, "Extrapolate reused predictions from the last two");
  arguments.add("--ab2-beta", &beta_, "By how much; implies --ab2");
  arguments.add("--skip", &skip_,
                "STEP,BLOCK: from that step on, skip the single blocks from BLOCK on");
  arguments.add("--tail-delta", &tail_delta_, "STEP,BLOCK: the same, but add what they last added");
  arguments.add("--double-blocks", &double_blocks_, "Run only this many (default: all)").range(0);
  arguments.add("--single-blocks", &single_blocks_, "Run only this many (default: all)").range(0);
  arguments.add("--only", &only_, "setup, text (fill the text cache) or warm-up, and write nothing")
      .choices({"setup", "text", "warm-up"});
}

DenoiseOptions StepArguments::options(const Arguments& arguments, bool given_noise) {
  DenoiseOptions options = options_;
  if (given_noise) {
    arguments.warn_of({&options_.seed}, "with --noise");
    options.seed = 0;
  } else if (!arguments.given(&options_.seed)) {
    options.seed = std::random_device()();
  }
  if (ab2_ || arguments.given(&beta_)) {
    if (options.reuse_period == 1) throw UsageError("--ab2 needs --reuse 2 or more");
    options.reuse_beta = beta_;
  }
  options.skip = late_blocks("--skip", skip_);
  options.tail_delta = late_blocks("--tail-delta", tail_delta_);
  if (arguments.given(&double_blocks_)) options.double_blocks = double_blocks_;
  if (arguments.given(&single_blocks_)) options.single_blocks = single_blocks_;
  options.extent = extent_of(only_);
  return options;
}

}  // namespace packdot::cli
