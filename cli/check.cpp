// A report that anyone can pass on. It names hardware and versions, but no user, host or path.
#include <fmt/ranges.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "check_cases.h"
#include "commands.h"
#include "options.h"
#include "packdot/host.h"
#include "packdot/synthesize.h"
#include "packdot/utf8.h"
#include "support.h"
#include "workload.h"

namespace packdot::cli {
namespace {

constexpr const char* kShape = "qwen3-1.7b";
constexpr const char* kType = "q4_k_m";

struct Expectation {
  CheckCase test;
  std::vector<float> values;
};

template <class... Args>
void say(fmt::format_string<Args...> format, Args&&... args) {
  fmt::print("{}\n", printable(fmt::format(format, std::forward<Args>(args)...)));
  std::fflush(stdout);
}

/// A kernel's release may have its builder's name after the version.
void describe_host(int threads) {
  utsname system{};
  uname(&system);
  const std::string_view release = system.release;
  say("packdot {} on {} {}, {}, with {} threads", PACKDOT_VERSION, system.sysname,
      release.substr(0, release.find_first_not_of("0123456789.")), system.machine,
      thread_count(threads));
}

/// The CPU's best target, and each GPU without its variants.
std::vector<std::string> usual_devices() {
  std::vector<std::string> names = {"cpu"};
  for (const auto& [name, description, available] : list_devices()) {
    if (!name.starts_with("cuda") && !name.starts_with("webgpu")) continue;
    if (!available) {
      say("{}: {}", name, description);
    } else if (std::ranges::count(name, ':') == 1) {
      names.push_back(name);
    }
  }
  return names;
}

/// As CheckCase::bound. NaN counts as infinite.
double largest_error(std::span<const float> found, std::span<const float> expected) {
  // Tokens differ in size, so what is typical goes by neighbours.
  constexpr size_t kRun = 256;
  double largest = 0;
  for (size_t first = 0; first < expected.size(); first += kRun) {
    const auto run = expected.subspan(first, std::min(kRun, expected.size() - first));
    const double squares = std::inner_product(run.begin(), run.end(), run.begin(), 0.0);
    const double typical = std::sqrt(squares / static_cast<double>(run.size()));
    for (size_t i = 0; i < run.size(); ++i) {
      const double error = std::abs(found[first + i] - run[i]) / (std::abs(run[i]) + typical);
      largest = std::isnan(error) ? HUGE_VAL : std::max(largest, error);
    }
  }
  return largest;
}

bool check_ops(const Device& device, const std::vector<Expectation>& all) {
  size_t passed = 0;
  std::pair<double, std::string_view> closest = {0, "none"};
  for (const auto& [test, expected] : all) {
    try {
      const double error = largest_error(test.run(device), expected);
      check(error <= test.bound, "the error is {:.3g}, where {} is allowed", error, test.bound);
      ++passed;
      if (error > 0) closest = std::max(closest, {error / test.bound, test.name});
    } catch (const Error& error) {
      say("  FAILED {}: {}", test.name, error.what());
    }
  }
  say("  {} of {} op cases match the reference, the worst within {:.0f}% of its bound ({})", passed,
      all.size(), 100 * closest.first, closest.second);
  return passed == all.size();
}

/// Takes up to `most` tokens, but no more than fit in a few seconds. Returns how many, and their
/// rate.
std::pair<int, double> time_tokens(int least, int most,
                                   const std::function<double(int)>& seconds_for) {
  constexpr double kSeconds = 1.5;
  seconds_for(least);
  int tokens = least;
  for (double expected = seconds_for(least); tokens < most && 2 * expected < kSeconds;
       expected *= 2)
    tokens *= 2;
  seconds_for(tokens);
  return {tokens, tokens / median_of(3, [&] { return seconds_for(tokens); })};
}

void time_model(const Device& device) {
  constexpr int kPrompt = 512, kSteps = 64;
  LanguageModel model(synthesize(kShape, kType, {.threads = device.options().threads}), device,
                      {.context = kPrompt, .draft = {DraftSource::None}});
  Workload workload(model, device, 1, 0);
  const auto [prompt, prefill] =
      time_tokens(32, kPrompt, [&](int tokens) { return workload.seconds(tokens, 1); });
  const auto [steps, decode] =
      time_tokens(2, kSteps, [&](int tokens) { return workload.seconds(1, tokens); });
  say("  {} in {}, in tokens/s: {:.0f} for a prompt of {}, and {:.1f} for {} steps, which reads "
      "{:.0f} GB/s",
      kShape, kType, prefill, prompt, decode, steps,
      1e-9 * decode * static_cast<double>(model.weight_bytes()));
}

void time_if_it_fits(const Device& device) {
  try {
    time_model(device);
  } catch (const OutOfMemory& error) {
    say("  not timed: {}", error.what());
  }
}

}  // namespace

void check_command(Arguments& arguments) {
  std::vector<std::string> names;
  bool untimed = false;
  int threads = 0;
  arguments.add("--device", &names, "Devices, separated by commas (default: the CPU and each GPU)");
  arguments.add("--no-benchmark", &untimed, "Only compare the ops");
  add_threads(arguments, threads);
  arguments.parse();
  // A mistyped name is no fault of the machine.
  for (const std::string& name : names) Device::open(name);

  describe_host(threads);
  const bool chosen = !names.empty();
  if (!chosen) names = usual_devices();
  std::vector<Expectation> expectations;
  const Device reference = Device::open("reference", {threads});
  for (const CheckCase& test : check_cases()) expectations.push_back({test, test.run(reference)});

  std::vector<std::string> failed;
  for (const std::string& name : names) {
    try {
      const Device device = Device::open(name, {threads});
      const bool emulated = device.kind() == DeviceKind::EmulatedGpu;
      say("{}: {}{}", device.info().name, device.info().description,
          emulated && !chosen ? "; left out, since it is software" : "");
      if (emulated && !chosen) continue;
      if (!check_ops(device, expectations)) {
        failed.push_back(name);
      } else if (!untimed && !emulated && name != "reference") {
        time_if_it_fits(device);
      }
    } catch (const Error& error) {
      say("  FAILED {}: {}", name, error.what());
      failed.push_back(name);
    }
  }
  check(failed.empty(), "do not use {}: see above", fmt::join(failed, ", "));
}

}  // namespace packdot::cli
