#include "io/tensor_scales.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "core/floats.h"
#include "families/tensor_table.h"
#include "formats/catalog.h"
#include "io/gguf_types.h"
#include "io/input_file.h"

namespace packdot {

int64_t multiplier_count(const CheckpointTensor& tensor) {
  return tensor.shape.size() == 3 ? std::max<int64_t>(tensor.shape[0], 1) : 1;
}

std::optional<std::vector<float>> multipliers_of(const PackedMatrix& matrix, int64_t count) {
  std::vector<float> multipliers(count, matrix.multiplier);
  const int64_t run = matrix.rows / count;
  for (int64_t row = 0; stores_row_scales(matrix) && row < matrix.rows; ++row) {
    const float own = matrix.multiplier * load_float(matrix.scales.data(), DType::F32, row);
    if (row % run == 0) multipliers[row / run] = own;
    if (own != multipliers[row / run]) return std::nullopt;
  }
  return multipliers;
}

PackedMatrix with_multipliers(PackedMatrix matrix, const std::vector<float>& multipliers) {
  check(std::ranges::all_of(multipliers, [](float each) { return std::isfinite(each); }),
        "a scale is not finite");
  const bool equal = std::ranges::count(multipliers, multipliers[0]) == std::ssize(multipliers);
  matrix.multiplier = equal ? multipliers[0] : 1;
  if (equal && matrix.format != Format::W8A8) return matrix;
  check(takes_row_scales(matrix.format), "{} weights cannot have a scale for each expert",
        format_info(matrix.format).name);
  const auto held = std::make_shared<std::pair<std::vector<float>, std::shared_ptr<const void>>>(
      matrix.rows, matrix.owner);
  for (int64_t row = 0; row < matrix.rows; ++row)
    held->first[row] = multipliers[row * std::ssize(multipliers) / matrix.rows];
  matrix.multiplier = 1;
  matrix.scales = std::as_bytes(std::span(held->first));
  matrix.scale_type = DType::F32;
  matrix.owner = held;
  return matrix;
}

bool is_routing_scale(const Checkpoint& model, std::string_view name) {
  const auto* architecture = std::get_if<std::string>(model.metadata.find("general.architecture"));
  return architecture != nullptr && *architecture == "gemma4" &&
         (name.ends_with(info_of(TensorRole::RouterNorm).name) ||
          name.ends_with(info_of(TensorRole::ExpertScales).name));
}

void apply_tensor_scales(Checkpoint& model) {
  std::vector<CheckpointTensor>& tensors = model.tensors;
  std::unordered_map<std::string_view, const CheckpointTensor*> by_name;
  for (const CheckpointTensor& tensor : tensors) by_name[tensor.name] = &tensor;
  for (CheckpointTensor& tensor : tensors) {
    const auto found = by_name.find(gguf::scale_name(tensor.name));
    if (found == by_name.end() || is_routing_scale(model, found->first)) continue;
    tensor.read = [read = std::move(tensor.read), scale = *found->second,
                   experts = multiplier_count(tensor)] {
      const int64_t count = element_count(scale.shape);
      check(count == 1 || count == experts, "tensor {} must have one element", scale.name);
      const PackedMatrix matrix = read();
      return about("tensor " + scale.name,
                   [&] { return with_multipliers(matrix, dequantize(scale.read())); });
    };
  }
}

}  // namespace packdot
