#include "models/flux/plan.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "models/flux/checks.h"

namespace packdot::flux {
namespace {

int limited(std::string_view kind, std::optional<int> limit, int blocks) {
  check(limit.value_or(0) >= 0 && limit.value_or(0) <= blocks,
        "cannot run {} of the model's {} {} blocks", limit.value_or(0), blocks, kind);
  return limit.value_or(blocks);
}

void check_late(std::string_view name, const std::optional<LateBlocks>& late, int least,
                int blocks) {
  if (!late) return;
  check(late->from_step >= 1, "{} must start at step 1 or later, not {}", name, late->from_step);
  check(late->from_block >= least && late->from_block < blocks,
        "{} must start at single block {} to {}, not {}", name, least, blocks - 1,
        late->from_block);
}

std::vector<float> times_of(const DenoiserConfig& config, LatentGrid grid,
                            const DenoiseOptions& options) {
  const std::vector<float>& times = options.times;
  if (times.empty())
    return denoise_schedule(grid.tokens(), options.steps.value_or(config.default_steps()));
  check(times.size() >= 2 && times.size() <= kMostSteps + 1, "there must be 2 to {} times, not {}",
        kMostSteps + 1, times.size());
  for (size_t i = 0; i < times.size(); ++i) {
    check(times[i] >= 0 && times[i] <= 1 && (i == 0 || times[i] < times[i - 1]),
          "the times must fall, from at most 1 to at least 0, but time {} is {}", i, times[i]);
  }
  return times;
}

std::vector<float> last_share(std::vector<float> times, float strength) {
  // As a float, 0.6 is a little more, yet 0.6 of 5 steps are 3.
  const double steps = static_cast<double>(times.size() - 1) * strength * (1 - 0x1p-22);
  times.erase(times.begin(), times.end() - 1 - static_cast<ptrdiff_t>(std::ceil(steps)));
  return times;
}

}  // namespace

Plan::Plan(const DenoiserConfig& config, LatentGrid grid, const DenoiseOptions& options)
    : double_blocks(limited("double", options.double_blocks, config.double_blocks)),
      single_blocks(limited("single", options.single_blocks, config.single_blocks)),
      guidance(options.guidance.value_or(config.default_guidance())) {
  check_grid(grid);
  if (!options.noise.empty())
    check_values("the noise", options.noise, grid.tokens() * config.latent_channels);
  check_references(config, grid, options.references);
  check_strength(options.strength);
  check(options.strength == 1 || !options.start.empty(),
        "a strength needs a picture to start from");
  if (!options.start.empty())
    check_values("the start", options.start, grid.tokens() * config.latent_channels);
  check(options.reuse_period >= 1, "the period of reuse must be at least 1, not {}",
        options.reuse_period);
  check(std::isfinite(options.reuse_beta) && std::isfinite(guidance),
        "the factors of reuse and guidance must be finite");
  check_late("skipping", options.skip, 0, single_blocks);
  check_late("the tail's delta", options.tail_delta, 1, single_blocks);
  if (options.tail_delta) tail_start = options.tail_delta->from_block;

  const std::vector<float> times = last_share(times_of(config, grid, options), options.strength);
  const int count = static_cast<int>(times.size()) - 1;
  for (int i = 0; i < count; i = steps.back().done) {
    const auto applies = [&](const std::optional<LateBlocks>& late) {
      return late && i >= late->from_step;
    };
    const int done = i + std::min(options.reuse_period, count - i);
    const float extrapolated = i == 0 ? 0 : options.reuse_beta * (times[done] - times[i + 1]);
    Step& step = steps.emplace_back(Step{.time = times[i],
                                         .single_blocks = single_blocks,
                                         .tail = options.tail_delta ? Tail::Store : Tail::None,
                                         .weight = times[done] - times[i] + extrapolated,
                                         .previous_weight = -extrapolated,
                                         .done = done});
    report.reused_steps += done - i - 1;
    if (applies(options.tail_delta)) {
      step.single_blocks = tail_start;
      step.tail = Tail::Add;
      report.replaced_blocks += single_blocks - step.single_blocks;
    } else if (applies(options.skip)) {
      step.single_blocks = options.skip->from_block;
      step.tail = Tail::None;
      report.skipped_blocks += single_blocks - step.single_blocks;
    }
  }
}

void Plan::check_stop(const std::string& name) const {
  bool known = name == "input_projection" || name == "double_blocks";
  for (const auto& [kind, blocks] :
       {std::pair("double", double_blocks), {"single", single_blocks}}) {
    for (int i = 0; i < blocks; ++i) {
      const std::string block = fmt::format("{}_block_{}", kind, i);
      known |= name == block || name == block + "_attn";
    }
  }
  check(
      known,
      "cannot stop after '{}': choose input_projection, double_blocks, double_block_I[_attn] with "
      "I below {}, or single_block_I[_attn] with I below {}",
      name, double_blocks, single_blocks);
}

}  // namespace packdot::flux
