#include "image_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "terminal.h"

namespace packdot::cli {
namespace {

using Report = nlohmann::ordered_json;

std::string readable_time(double milliseconds) {
  return milliseconds < 1000 ? fmt::format("{:.1f} ms", milliseconds)
                             : fmt::format("{:.2f} s", milliseconds / 1000);
}

Report json_of(const Snapshot& part) {
  const Statistics& s = part.statistics;
  return {{"shape", {part.rows, part.cols}},
          {"finite", s.finite},
          {"non_finite", s.non_finite},
          {"min", s.min},
          {"max", s.max},
          {"mean", s.mean},
          {"deviation", s.deviation},
          {"values", part.values}};
}

void print_snapshot(std::string_view name, const Snapshot& part) {
  constexpr size_t kShownValues = 8;
  const Statistics& s = part.statistics;
  fmt::print(
      "{} [{}, {}]: {} finite, {} not; min {:.6g}, max {:.6g}, mean {:.6g}, deviation {:.6g}\n",
      name, part.rows, part.cols, s.finite, s.non_finite, s.min, s.max, s.mean, s.deviation);
  fmt::print(
      "  {:.6g}\n",
      fmt::join(std::span(part.values).first(std::min(kShownValues, part.values.size())), " "));
}

}  // namespace

void print_report(const DenoiseReport& r, uint64_t seed, double decode_milliseconds, bool json) {
  const char* const source = name_of(r.text_source);
  const double largest = std::max(std::abs(r.latent.min), std::abs(r.latent.max));
  if (json) {
    Report phases = Report::object();
    for (const auto& [phase, time] : r.phases) phases[phase] = time;
    const Report milliseconds = {{"load", r.load},
                                 {"setup", r.setup},
                                 {"text", r.text},
                                 {"total_steps", r.total_steps},
                                 {"median_step", r.median_step},
                                 {"read_back", r.read_back},
                                 {"decode", decode_milliseconds}};
    const Report all = {{"seed", seed},
                        {"milliseconds", milliseconds},
                        {"phases", phases},
                        {"text_source", source},
                        {"reused_steps", r.reused_steps},
                        {"skipped_blocks", r.skipped_blocks},
                        {"replaced_blocks", r.replaced_blocks},
                        {"finite_values", r.latent.finite},
                        {"largest_magnitude", largest}};
    fmt::print("{}\n", all.dump());
    return;
  }
  report(fmt::format("seed: {}; load: {}; text: {} ({}); steps: {}, {} each; decode: {}", seed,
                     readable_time(r.load), readable_time(r.text), source,
                     readable_time(r.total_steps), readable_time(r.median_step),
                     readable_time(decode_milliseconds)));
  if (r.reused_steps + r.skipped_blocks + r.replaced_blocks > 0) {
    report(
        fmt::format("reused steps: {}; skipped blocks: {}; blocks replaced by the tail's delta: {}",
                    r.reused_steps, r.skipped_blocks, r.replaced_blocks));
  }
  if (r.phases.empty()) return;
  for (const auto& [phase, time] : r.phases)
    report(fmt::format("{}: {}", phase, readable_time(time)));
  report(fmt::format("setup: {}; read-back: {}; latent: {} finite values, the largest {:.4g}",
                     readable_time(r.setup), readable_time(r.read_back), r.latent.finite, largest));
}

void print_stopped(const Stopped& stopped, bool json) {
  if (json) {
    fmt::print("{}\n",
               Report({{"text", json_of(stopped.text)}, {"image", json_of(stopped.image)}}).dump());
    return;
  }
  print_snapshot("text", stopped.text);
  print_snapshot("image", stopped.image);
}

}  // namespace packdot::cli
