#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench.h"
#include "options.h"
#include "random_index.h"

namespace packdot::cli {
namespace {

/// Some long sequences, and some short ones.
struct Case {
  std::string_view name;
  int queries;
  int long_count;
  int long_length;
  int short_count = 0;
  int short_length = 0;
};

/// Those of MiniMax Sparse Attention. The decode cases do equal work, and differ in balance.
constexpr Case kCases[] = {
    {"prefill_q8k_k8k", 8192, 1, 8192},       {"prefill_q8k_k64k", 8192, 1, 65536},
    {"decode_uniform", 8, 30, 67584},         {"decode_1x2x", 8, 1, 135168, 29, 65253},
    {"decode_5x2x", 8, 5, 135168, 25, 54067}, {"decode_1x3x", 8, 1, 202752, 29, 62923},
    {"decode_1x4x", 8, 1, 270336, 29, 60592},
};

constexpr std::string_view kCustom = "custom";

std::vector<std::string> case_names() {
  std::vector<std::string> names;
  for (const Case& each : kCases) names.emplace_back(each.name);
  names.emplace_back(kCustom);
  return names;
}

Case case_named(std::string_view name, const Case& custom) {
  return name == kCustom ? custom : *std::ranges::find(kCases, name, &Case::name);
}

std::string keys_of(const Case& test) {
  std::string text = fmt::format("{}x{}", test.long_count, test.long_length);
  if (test.short_count > 0) text += fmt::format("+{}x{}", test.short_count, test.short_length);
  return text;
}

/// Counts only the pairs of a query and a key that the mask leaves.
double operations_of(const IndexShape& shape) {
  double pairs = 0;
  for (const double length : shape.lengths) {
    const double seeing = std::min<double>(shape.queries, length);
    pairs += seeing * (length - (seeing - 1) / 2);
  }
  return 2 * pairs * shape.heads * kIndexSize;
}

/// A count of -1 is chosen to suit the device.
struct Timing {
  int warm_up = -1;
  int calls = -1;
  int repetitions = 3;

  double seconds_per_call(const Device& device, const Program& program) const {
    const auto seconds_for = [&](int count) { return seconds_of_runs(device, program, count); };
    const double first = seconds_for(1);
    // On a CPU one call can take seconds.
    const auto count = [&](int given, int usual, double seconds) {
      if (given >= 0) return given;
      return runs_on_host(device) ? static_cast<int>(std::min<double>(usual, seconds / first))
                                  : usual;
    };
    seconds_for(count(warm_up, 10, 0.05));
    const int each = std::max(count(calls, 100, 0.5), 1);
    double total = 0;
    for (int i = 0; i < repetitions; ++i) total += seconds_for(each);
    return total / repetitions / each;
  }
};

}  // namespace

void bench_indexer_command(Arguments& arguments) {
  std::vector<std::string> names;
  std::vector<std::string> format_names = {"nvfp4"};
  std::string layout(name_of(ScaleLayout::Preordered));
  Case custom = {kCustom, 4096, 1, 4096};
  IndexShape shape;
  Timing timing;
  arguments.add("--case", &names, "Cases such as decode_uniform, or custom (default: all seven)")
      .choices(case_names());
  arguments.add("--format", &format_names, "nvfp4, mxfp4, or both separated by a comma");
  arguments.add("--scale-layout", &layout, "preordered_mma or public");
  arguments.add("--shuffle-pages", &shape.shuffled, "Put the pages in random order");
  arguments.add("--batch", &custom.long_count, "Sequences in the custom case").range(1, 1 << 16);
  arguments.add("--queries", &custom.queries, "Queries in each").range(1, 1 << 24);
  arguments.add("--length", &custom.long_length, "Keys in each").range(1, 1 << 24);
  arguments.add("--heads", &shape.heads, "Query heads").range(1, 1024);
  arguments.add("--kv-heads", &shape.key_heads, "Key heads").range(1, 1024);
  arguments.add("--warm-up", &timing.warm_up, "Calls before timing (default: 10; fewer on a CPU)")
      .range(0);
  arguments.add("--calls", &timing.calls, "Calls in a timing (default: 100; fewer on a CPU)")
      .range(1);
  arguments.add("-r,--repetitions", &timing.repetitions, "Timings to take the mean of")
      .range(1, 1e6);
  const DeviceArguments device_arguments(arguments);
  Results results(arguments);
  arguments.parse();
  if (shape.heads % shape.key_heads != 0) {
    throw UsageError(
        fmt::format("--heads {} is not a multiple of --kv-heads {}", shape.heads, shape.key_heads));
  }

  std::vector<Case> cases;
  for (const std::string& name : names) cases.push_back(case_named(name, custom));
  if (arguments.given(&custom.long_count) || arguments.given(&custom.queries) ||
      arguments.given(&custom.long_length)) {
    if (cases.empty()) cases = {custom};
    if (std::ranges::count(cases, custom.name, &Case::name) == 0) {
      throw UsageError("--batch, --queries and --length apply only to --case custom");
    }
  }
  if (cases.empty()) cases.assign(std::begin(kCases), std::end(kCases));
  std::vector<Fp4Format> formats(format_names.size());
  std::ranges::transform(format_names, formats.begin(), parse_fp4_format);
  shape.format.layout = parse_scale_layout(layout);

  const Device device = device_arguments.open();
  for (const Case& test : cases) {
    shape.queries = test.queries;
    shape.lengths.assign(test.long_count, test.long_length);
    shape.lengths.insert(shape.lengths.end(), test.short_count, test.short_length);
    for (const Fp4Format format : formats) {
      shape.format.elements = format;
      const RandomIndex index(device, shape, 1);
      const double seconds = timing.seconds_per_call(device, device.record({index.op()}));
      // The spaces in a heading widen its column.
      results.print(
          {{"case", "case            ", std::string(test.name)},
           {"format", "format", std::string(name_of(format))},
           {"scale_layout", "layout        ", std::string(name_of(shape.format.layout))},
           {"pages", "", shape.shuffled ? "shuffled" : "in order"},
           {"queries", "queries", fmt::format("{}x{}", shape.lengths.size(), test.queries)},
           {"keys", "keys             ", keys_of(test)},
           {"heads", "", shape.heads},
           {"kv_heads", "", shape.key_heads},
           {"microseconds", "", 1e6 * seconds},
           {"milliseconds", "milliseconds", 1e3 * seconds},
           {"tflops", "TFLOPS", 1e-12 * operations_of(shape) / seconds},
           {"device", "device", device.info().name},
           {"kernel", "", device.describe(index.op())}});
    }
  }
}

}  // namespace packdot::cli
