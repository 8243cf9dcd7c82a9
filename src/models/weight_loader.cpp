#include "models/weight_loader.h"

#include "core/check.h"
#include "families/tensor_table.h"
#include "io/input_file.h"

namespace packdot {

std::span<float> StoredProjection::bias_of(size_t part) {
  int64_t first = 0;
  for (size_t i = 0; i < part; ++i) first += parts[i].rows;
  return bias.empty() ? std::span<float>() : std::span(bias).subspan(first, parts[part].rows);
}

void StoredProjection::scale(size_t part, float factor) {
  parts[part].multiplier *= factor;
  for (float& value : bias_of(part)) value *= factor;
}

std::vector<float> WeightLoader::floats(TensorRole role, int layer) const {
  return finite_floats(index_.find(tensor_name(role, layer) + ".weight"));
}

std::vector<float> WeightLoader::bias(TensorRole role, int layer) const {
  const std::string name = tensor_name(role, layer) + ".bias";
  return index_.has(name) ? finite_floats(index_.find(name)) : std::vector<float>();
}

StoredProjection WeightLoader::read(int layer, std::initializer_list<TensorRole> parts,
                                    std::vector<float> norm) const {
  StoredProjection stored = {std::move(norm)};
  int64_t rows = 0;
  for (const TensorRole role : parts) {
    const CheckpointTensor& tensor = index_.find(tensor_name(role, layer) + ".weight");
    stored.names += (stored.names.empty() ? "" : ", ") + tensor.name;
    if (const std::vector<float> own = bias(role, layer); !own.empty()) {
      stored.bias.resize(rows);
      stored.bias.insert(stored.bias.end(), own.begin(), own.end());
    }
    rows += stored.parts.emplace_back(tensor.read()).rows;
  }
  if (!stored.bias.empty()) stored.bias.resize(rows);
  return stored;
}

Buffer WeightLoader::upload(const std::vector<float>& values, int64_t rows) {
  if (values.empty()) return {};
  nbytes_ += values.size() * sizeof(float);
  Buffer buffer = device_.allocate(DType::F32, rows, std::ssize(values) / rows);
  device_.upload(buffer, std::as_bytes(std::span(values)));
  return buffer;
}

Projection WeightLoader::upload(StoredProjection&& given, int experts) {
  const StoredProjection stored = std::move(given);
  const Matrix weights = about("tensor " + stored.names, [&] {
    return device_.load(stored.parts, {.finite = true, .experts = experts});
  });
  nbytes_ += weights.nbytes();
  return {upload(stored.norm), spec_.norm_eps, weights, upload(stored.bias)};
}

}  // namespace packdot
