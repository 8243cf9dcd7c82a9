#include "models/flux/sampling.h"

#include <algorithm>
#include <numeric>

#include "core/stopwatch.h"

namespace packdot::flux {
namespace {

Buffer like(const Device& device, const Tensor& tensor) {
  return device.allocate(tensor.type, tensor.rows, tensor.cols);
}

/// Waits for the device at the end of each phase, and adds up their times.
class Profiler {
 public:
  Profiler(const Device& device, Profile profile, DenoiseReport& report)
      : device_(device), fine_(profile == Profile::Fine), phases_(report.phases) {}

  void run(const std::vector<Stage>& stages) {
    for (const Stage& stage : stages) {
      enter(!fine_ && stage.phase.starts_with("single_") ? "single_blocks" : stage.phase);
      for (const Op& op : stage.ops) device_.run(op);
    }
  }

  /// An empty phase is not counted.
  void enter(std::string_view phase) {
    if (phase == current_) return;
    device_.synchronize();
    const double time = stopwatch_.lap();
    const std::string_view ended = std::exchange(current_, phase);
    if (ended.empty()) return;
    auto found = std::ranges::find(phases_, ended, &std::pair<std::string, double>::first);
    if (found == phases_.end()) found = phases_.emplace(found, ended, 0);
    found->second += time;
  }

 private:
  const Device& device_;
  bool fine_;
  std::vector<std::pair<std::string, double>>& phases_;
  std::string_view current_;
  Stopwatch stopwatch_;
};

}  // namespace

Sampling::Sampling(const Device& device, const DenoiserConfig& config,
                   const TransformerWeights& weights, JointLayout layout)
    : device_(device),
      transformer_(device, config, weights, std::move(layout)),
      programs_(device),
      previous_(like(device, transformer_.prediction())),
      unguided_(like(device, transformer_.prediction())) {}

Pass Sampling::pass_of(const Plan& plan, const Step& step, bool unguided) {
  Pass pass = {plan.double_blocks, step.single_blocks};
  if (step.tail == Tail::None) return pass;
  Buffer& tail = tails_[unguided];
  if (!tail.tensor()) tail = like(device_, transformer_.stream());
  pass.tail = tail.tensor().memory;
  if (step.tail == Tail::Store) pass.tail_start = plan.tail_start;
  return pass;
}

const Program& Sampling::program(const Pass& pass) {
  return programs_.get(pass, [&] {
    std::vector<Op> ops;
    for (const Stage& stage : transformer_.stages(pass))
      ops.insert(ops.end(), stage.ops.begin(), stage.ops.end());
    return ops;
  });
}

void Sampling::prepare(const Plan& plan) {
  for (const Step& step : plan.steps) {
    program(pass_of(plan, step, false));
    if (plan.guidance != 1) program(pass_of(plan, step, true));
  }
}

void Sampling::evaluate(const Pass& pass, const Tensor& text, float time) {
  transformer_.set_inputs(text, time);
  program(pass).run();
}

void Sampling::update(const Plan& plan, const Step& step, const DenoiseOptions& options) const {
  const Tensor x = transformer_.latent();
  const Tensor& v = transformer_.prediction();
  if (plan.guidance != 1)
    device_.run(WeightedSum{v, v, plan.guidance, unguided_, 1 - plan.guidance});
  device_.run(WeightedSum{x, x, 1, v, step.weight});
  if (step.previous_weight != 0) device_.run(WeightedSum{x, x, 1, previous_, step.previous_weight});
  if (options.reuse_beta != 0) device_.run(WeightedSum{v, previous_});
}

void Sampling::run(const Plan& plan, const DenoiseOptions& options, const Tensor& text,
                   const Tensor& empty, DenoiseReport& report) {
  const bool profiled = options.profile != Profile::Off;
  const bool waits = profiled || options.progress;
  Profiler profiler(device_, options.profile, report);
  const auto predict = [&](const Step& step, bool unguided) {
    const Pass pass = pass_of(plan, step, unguided);
    if (!profiled) return evaluate(pass, unguided ? empty : text, step.time);
    profiler.enter(kFirstPhase);
    transformer_.set_inputs(unguided ? empty : text, step.time);
    profiler.run(transformer_.stages(pass));
  };

  const int count = plan.steps.back().done;
  if (options.progress) options.progress(0, count);
  std::vector<double> times;
  for (const Step& step : plan.steps) {
    Stopwatch stopwatch;
    if (empty) {
      predict(step, true);
      device_.run(WeightedSum{transformer_.prediction(), unguided_});
    }
    predict(step, false);
    update(plan, step, options);
    if (profiled) profiler.enter({});
    if (waits || step.done == count) device_.synchronize();
    times.push_back(stopwatch.lap());
    if (options.progress) options.progress(step.done, count);
  }
  report.total_steps = std::accumulate(times.begin(), times.end(), 0.0);
  report.median_step =
      waits ? median(times) : report.total_steps / static_cast<double>(times.size());
}

}  // namespace packdot::flux
