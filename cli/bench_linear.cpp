#include <algorithm>
#include <array>
#include <optional>

#include "bench.h"
#include "options.h"
#include "packdot/packed_arrays.h"
#include "support.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

constexpr int64_t kMostCopies = 4096;

std::vector<Matrix> load_copies(const Device& device, const PackedMatrix& weights) {
  std::vector<Matrix> copies = {device.load(weights)};
  const int64_t count = ceil_div(rotation_bytes(device), static_cast<int64_t>(copies[0].nbytes()));
  if (count > kMostCopies) report("warning: a matrix this small may stay in cache");
  while (std::ssize(copies) < std::min(count, kMostCopies)) copies.push_back(device.load(weights));
  return copies;
}

std::optional<DType> parse_input(const std::string& name) {
  for (const DType type : {DType::F32, DType::F16, DType::BF16}) {
    if (name == name_of(type)) return type;
  }
  return std::nullopt;
}

}  // namespace

void bench_linear_command(Arguments& arguments) {
  std::vector<std::string> types;
  std::vector<int> batches = {1};
  int n = 4096;
  int k = 4096;
  std::string input_name;
  bool int8 = false;
  int repetitions = 5;
  QuantizeOptions options;
  arguments.add("--type", &types, "Weight formats, separated by commas").required();
  arguments.add("-m", &batches, "Rows of activations, separated by commas").range(1);
  arguments.add("-n", &n, "Outputs").range(1);
  arguments.add("-k", &k, "Inputs").range(1);
  arguments
      .add("--input", &input_name,
           "f32, f16 or bf16, for the output too (default: f32 on a CPU, else the fastest)")
      .choices({"f32", "f16", "bf16"});
  arguments.add("--int8", &int8, "Let a GPU round to int8, as in a language model's layers");
  arguments.add("--group", &options.group,
                "Inputs that share a scale, in a format with groups such as q4_zp");
  arguments.add("-r,--repetitions", &repetitions, "Samples to take the median of").range(1, 1e6);
  const DeviceArguments device_arguments(arguments);
  Results results(arguments);
  arguments.parse();

  const std::optional<DType> input = parse_input(input_name);
  std::vector<Format> formats;
  for (const std::string& type : types) {
    const Format format = formats.emplace_back(parse_format(type));
    packed_sizes({.format = format, .rows = n, .cols = k, .group = options.group});
  }
  if (std::ranges::none_of(formats, [](Format format) { return format_info(format).has_groups; }))
    arguments.warn_of({&options.group}, "without a format that has groups, such as q4_zp");
  const Device device = device_arguments.open();
  options.threads = device_arguments.threads;

  for (const Format format : formats) {
    const PackedMatrix weights = random_matrix(format, n, k, 1, options);
    const std::vector<Matrix> copies = load_copies(device, weights);
    const DType type =
        input.value_or(runs_on_host(device) ? DType::F32 : copies[0].preferred_input());
    for (const int64_t m : batches) {
      // Neighbouring products of one input would share its rounding, which is to be timed.
      const std::array x = {random_activations(device, type, m, k),
                            random_activations(device, type, m, k)};
      const Buffer y = device.allocate(type, m, n);
      std::vector<Op> ops;
      ops.reserve(copies.size());
      for (const Matrix& copy : copies) {
        ops.emplace_back(
            Linear{.x = x[ops.size() % 2],
                   .weights = copy,
                   .y = y,
                   .activations = int8 ? Activations::Int8Allowed : Activations::Fastest});
      }
      const double seconds = seconds_per_run(device, device.record(ops), repetitions) /
                             static_cast<double>(ops.size());
      const auto bytes =
          static_cast<double>(weights.nbytes() + m * (int64_t{n} + k) * size_of(type));
      results.print({{"type", "type", std::string(format_info(format).name)},
                     {"input", "input", std::string(name_of(type))},
                     {"m", "m", m},
                     {"n", "n", n},
                     {"k", "k", k},
                     {"microseconds", "microseconds", 1e6 * seconds},
                     {"gigabytes_per_second", "GB/s", 1e-9 * bytes / seconds},
                     {"tflops", "TFLOPS", 2e-12 * static_cast<double>(m) * n * k / seconds},
                     {"copies", "", std::ssize(copies)},
                     {"device", "device", device.info().name},
                     {"kernel", "kernel", device.describe(ops[0])}});
    }
  }
}

}  // namespace packdot::cli
