#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "commands.h"
#include "options.h"
#include "packdot/host.h"
#include "packdot/hub.h"
#include "packdot/utf8.h"
#include "terminal.h"

namespace packdot::cli {
namespace {

using Report = nlohmann::ordered_json;

struct Tally {
  int64_t tensors = 0;
  uint64_t parameters = 0;
  uint64_t bytes = 0;

  void add(const CheckpointTensor& tensor) {
    ++tensors;
    parameters +=
        std::reduce(tensor.shape.begin(), tensor.shape.end(), uint64_t{1}, std::multiplies());
    bytes += tensor.nbytes;
  }

  double bits_per_weight() const {
    return parameters == 0 ? 0 : 8.0 * static_cast<double>(bytes) / static_cast<double>(parameters);
  }
};

/// A value on one short line.
struct Summarise {
  std::string operator()(const std::string& text) const {
    constexpr size_t kMostBytes = 80;
    if (text.size() <= kMostBytes) return fmt::format("\"{}\"", printable(text));
    size_t end = kMostBytes;
    while (end > 0 && (text[end] & 0xC0) == 0x80) --end;
    return fmt::format("\"{}\"... ({} bytes)", printable(text.substr(0, end)), text.size());
  }

  template <class T>
  std::string operator()(const std::vector<T>& values) const {
    constexpr size_t kMostElements = 4;
    std::string shown;
    for (size_t i = 0; i < std::min(values.size(), kMostElements); ++i) {
      shown += (i > 0 ? ", " : "") + (*this)(static_cast<T>(values[i]));
    }
    if (values.size() <= kMostElements) return fmt::format("[{}]", shown);
    return fmt::format("[{}, ...] ({} elements)", shown, values.size());
  }

  template <class T>
  std::string operator()(T number) const {
    return fmt::format("{}", number);
  }
};

void print_tally(std::string_view name, const Tally& tally) {
  fmt::print("  {:<12} {:>5} tensors {:>14} parameters {:>10} {:>6.2f} bits per weight\n", name,
             tally.tensors, tally.parameters, readable_size(tally.bytes), tally.bits_per_weight());
}

void print_text(const std::string& path, const Checkpoint& checkpoint, const Tally& total) {
  fmt::print("{}\n\nMetadata\n", printable(path));
  for (const auto& [key, value] : checkpoint.metadata.entries()) {
    fmt::print("  {:<44} {}\n", printable(key), std::visit(Summarise(), value));
  }
  fmt::print("\nTensors\n");
  std::map<std::string, Tally> by_type;
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    std::string shape;
    for (const int64_t extent : tensor.shape) {
      shape += fmt::format("{}{}", shape.empty() ? "" : " x ", extent);
    }
    fmt::print("  {:<44} {:<10} {:>16} {:>10}\n", printable(tensor.name), tensor.type, shape,
               readable_size(tensor.nbytes));
    by_type[tensor.type].add(tensor);
  }
  fmt::print("\nTypes\n");
  for (const auto& [type, tally] : by_type) print_tally(type, tally);
  print_tally("total", total);
}

void print_json(const std::string& path, const Checkpoint& checkpoint, const Tally& total) {
  Report result = {{"path", path},
                   {"parameters", total.parameters},
                   {"bytes", total.bytes},
                   {"bits_per_weight", total.bits_per_weight()},
                   {"metadata", Report::object()},
                   {"tensors", Report::array()}};
  for (const auto& [key, value] : checkpoint.metadata.entries()) {
    result["metadata"][key] = std::visit([](const auto& stored) { return Report(stored); }, value);
  }
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    result["tensors"].push_back({{"name", tensor.name},
                                 {"type", tensor.type},
                                 {"shape", tensor.shape},
                                 {"bytes", tensor.nbytes}});
  }
  // Escaping all but ASCII also keeps the 8-bit control characters from a terminal.
  fmt::print("{}\n", result.dump(-1, ' ', true, Report::error_handler_t::replace));
}

}  // namespace

void inspect_command(Arguments& arguments) {
  std::string model;
  bool json = false;
  add_model(arguments, model);
  arguments.add("--json", &json, "Print one JSON object, with every value in full");
  arguments.parse();

  const std::string path = locate_model(model, show_progress("downloading"));
  const Checkpoint checkpoint = open_model(path, {.use = ModelUse::Tensors});
  Tally total;
  for (const CheckpointTensor& tensor : checkpoint.tensors) total.add(tensor);
  (json ? print_json : print_text)(path, checkpoint, total);
}

}  // namespace packdot::cli
