#include "bench.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <random>

#include "commands.h"
#include "packdot/utf8.h"
#include "support.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

/// A sample lasts at least this long, so that launching and waiting are no part of it.
constexpr double kSampleSeconds = 0.02;

constexpr Command kBenchmarks[] = {
    {"model", "Time a language model's prefill and decode", bench_model_command},
    {"linear", "Time a matrix multiplication on packed weights", bench_linear_command},
    {"attention", "Time attention on a KV cache", bench_attention_command},
    {"indexer", "Time the block scores of the FP4 indexer", bench_indexer_command},
    {"sparse", "Time attention to chosen blocks beside dense attention", bench_sparse_command},
    {"image", "Time a denoising step of FLUX.2 klein, or its VAE", bench_image_command},
    {"memory", "Time the reading of host memory, which bounds decode", bench_memory_command},
};

std::string json_line(const std::vector<Field>& fields) {
  nlohmann::ordered_json object;
  for (const Field& field : fields) {
    std::visit([&](const auto& value) { object[field.key] = value; }, field.value);
  }
  return object.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::string cell_text(const Field& field) {
  if (const auto* text = std::get_if<std::string>(&field.value)) return printable(*text);
  if (const auto* count = std::get_if<int64_t>(&field.value)) return std::to_string(*count);
  const double real = std::get<double>(field.value);
  return fmt::format("{:.{}f}", real, real < 1 ? 4 : real < 100 ? 2 : 1);
}

/// Text goes to the left and numbers to the right, in widths that do not depend on later rows.
std::string table_line(const std::vector<Field>& fields, bool headings) {
  std::string line;
  for (const Field& field : fields) {
    if (field.heading.empty()) continue;
    const std::string text = headings ? field.heading : cell_text(field);
    if (std::holds_alternative<std::string>(field.value)) {
      line += fmt::format("{:<{}}  ", text, std::max<size_t>(field.heading.size(), 11));
    } else {
      line += fmt::format("{:>{}}  ", text, std::max<size_t>(field.heading.size(), 7));
    }
  }
  return line.substr(0, line.find_last_not_of(' ') + 1);
}

}  // namespace

double seconds_of(const std::function<void()>& work) {
  Stopwatch stopwatch;
  work();
  return stopwatch.lap();
}

double seconds_of_runs(const Device& device, const Program& program, int runs) {
  return seconds_of([&] {
    for (int run = 0; run < runs; ++run) program.run();
    device.synchronize();
  });
}

double median_of(int repetitions, const std::function<double()>& measure) {
  std::vector<double> samples(repetitions);
  std::ranges::generate(samples, measure);
  std::ranges::sort(samples);
  return (samples[(repetitions - 1) / 2] + samples[repetitions / 2]) / 2;
}

bool runs_on_host(const Device& device) { return device.kind() == DeviceKind::Host; }

int64_t rotation_bytes(const Device& device) {
  constexpr int64_t kMegabyte = 1 << 20;
  if (!runs_on_host(device)) return 256 * kMegabyte;
#ifdef _SC_LEVEL3_CACHE_SIZE
  return std::max<int64_t>(96 * kMegabyte, 3 * sysconf(_SC_LEVEL3_CACHE_SIZE));
#else
  return 512 * kMegabyte;
#endif
}

Buffer random_activations(const Device& device, DType type, int64_t rows, int64_t cols) {
  Buffer buffer = device.allocate(type, rows, cols);
  std::vector<std::byte> bytes(rows * cols * size_of(type));
  std::minstd_rand random;
  std::normal_distribution<float> normal;
  // Drawing a long prompt's would take many seconds. With a prime period, its rows still differ.
  constexpr int64_t kPeriod = 4194301;
  std::vector<float> drawn(std::min(rows * cols, kPeriod));
  std::ranges::generate(drawn, [&] { return normal(random); });
  const PackedMatrix period = quantize(drawn, 1, std::ssize(drawn), parse_format(name_of(type)));
  for (size_t first = 0; first < bytes.size(); first += period.nbytes()) {
    std::copy_n(period.data.data(), std::min(period.nbytes(), bytes.size() - first), &bytes[first]);
  }
  device.upload(buffer, bytes);
  return buffer;
}

Buffer upload_indices(const Device& device, const std::vector<int32_t>& values, int64_t rows) {
  Buffer buffer = device.allocate(DType::I32, rows, std::ssize(values) / rows);
  device.upload(buffer, std::as_bytes(std::span(values)));
  return buffer;
}

double seconds_per_run(const Device& device, const Program& program, int repetitions) {
  const auto sample = [&](int runs) { return seconds_of_runs(device, program, runs) / runs; };
  int runs = 1;
  sample(runs);
  while (sample(runs) * runs < kSampleSeconds) runs *= 2;
  return median_of(repetitions, [&] { return sample(runs); });
}

Results::Results(Arguments& arguments) {
  arguments.add("--json", &json_, "Print a JSON object a line, in place of the table");
}

void Results::print(const std::vector<Field>& fields) {
  if (!json_ && !started_) fmt::print("{}\n", table_line(fields, true));
  started_ = true;
  fmt::print("{}\n", json_ ? json_line(fields) : table_line(fields, false));
  std::fflush(stdout);
}

void bench_command(Arguments& arguments) { arguments.dispatch(kBenchmarks); }

}  // namespace packdot::cli
