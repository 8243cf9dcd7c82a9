#include "io/importance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/floats.h"
#include "families/tensor_table.h"
#include "io/gguf_reader.h"
#include "io/gguf_types.h"
#include "io/recipe.h"

namespace packdot {
namespace {

using SumsOfSquares = std::map<std::string, std::vector<float>>;

SumsOfSquares read_gguf_form(const GgufFile& file) {
  constexpr std::string_view kEnding = ".in_sum2";
  SumsOfSquares sums;
  for (const StoredTensor& tensor : file.tensors) {
    if (tensor.name.ends_with(kEnding))
      sums[tensor.name.substr(0, tensor.name.size() - kEnding.size())] =
          dequantize(tensor.matrix());
  }
  return sums;
}

/// A count of entries, each with a name, a count of calls and an array. All counts are i32.
SumsOfSquares read_older_form(std::span<const std::byte> bytes) {
  const auto take = [&](uint64_t size) {
    check(size <= bytes.size(), "it is no importance matrix, or is cut short");
    return std::exchange(bytes, bytes.subspan(size)).first(size);
  };
  const auto count = [&] { return uint64_t{load_unaligned<uint32_t>(take(4).data())}; };
  SumsOfSquares sums;
  for (uint64_t left = count(); left > 0; --left) {
    std::vector<float>& values = sums[std::string(as_text(take(count())))];
    count();
    const std::span<const std::byte> stored = take(count() * sizeof(float));
    values.resize(stored.size() / sizeof(float));
    std::ranges::copy(stored, std::as_writable_bytes(std::span(values)).begin());
  }
  return sums;
}

}  // namespace

Importance::Importance(const std::filesystem::path& path, const Checkpoint& model) {
  const FileBytes file = open_input(path).read();
  SumsOfSquares sums = as_text(file.bytes).starts_with(gguf::kMagic)
                           ? read_gguf_form(read_gguf(path))
                           : about(path.string(), [&] { return read_older_form(file.bytes); });
  std::vector<std::string> missing;
  for (const CheckpointTensor& tensor : model.tensors) {
    if (!is_quantised(tensor)) continue;
    const auto found = sums.find(tensor.name);
    if (found == sums.end()) {
      // llama-imatrix looks only at the layers, unless it is asked for the head.
      const RoleInfo* role = role_named(tensor.name);
      if (role == nullptr || role->in_layer()) missing.push_back(tensor.name);
      continue;
    }
    const int64_t inputs = tensor.shape.back() * (tensor.shape.size() == 3 ? tensor.shape[0] : 1);
    check(std::ssize(found->second) == inputs,
          "{} was made for another model: it gives {} {} inputs, not {}", path.string(),
          tensor.name, found->second.size(), inputs);
    check(std::ranges::all_of(found->second,
                              [](float sum) { return sum >= 0 && std::isfinite(sum); }),
          "{} holds a value for {} that is negative or not finite", path.string(), tensor.name);
    set(tensor.name, std::move(found->second), tensor.shape.back());
  }
  check(!columns_.empty(), "{} is no importance matrix of this model: it names none of its tensors",
        path.string());
  if (!missing.empty()) {
    warn("{} lacks {} of the matrices, such as {}; they are rounded without it", path.string(),
         missing.size(), missing.front());
  }
}

void Importance::set(const std::string& tensor, std::vector<float> squares, int64_t cols) {
  // An input that the text never raised, or an expert that it never chose, still counts a little.
  constexpr double kFloor = 1e-6;
  for (auto run = squares.begin(); run != squares.end(); run += cols) {
    const double mean = std::accumulate(run, run + cols, 0.0) / static_cast<double>(cols);
    std::transform(run, run + cols, run,
                   [=](float square) { return mean > 0 ? square / mean + kFloor : 1; });
  }
  columns_[tensor] = std::move(squares);
}

std::span<const float> Importance::of(const std::string& tensor) const {
  const auto found = columns_.find(tensor);
  return found == columns_.end() ? std::span<const float>() : found->second;
}

}  // namespace packdot
