#include "models/weight_loader.h"

#include <algorithm>

#include "core/check.h"
#include "families/tensor_table.h"
#include "io/input_file.h"

namespace packdot {

int64_t StoredProjection::rows() const {
  int64_t rows = 0;
  for (const PackedMatrix& part : parts) rows += part.rows;
  return rows;
}

void StoredProjection::append(const StoredProjection& more) {
  check(parts.empty() || rotated == more.rotated,
        "a Hadamard rotation of only some of {} and {} is not supported", names, more.names);
  rotated = more.rotated;
  names += (names.empty() ? "" : ", ") + more.names;
  if (!more.bias.empty()) {
    bias.resize(rows());
    bias.insert(bias.end(), more.bias.begin(), more.bias.end());
  }
  parts.insert(parts.end(), more.parts.begin(), more.parts.end());
  if (!bias.empty()) bias.resize(rows());
}

void StoredProjection::reorder(const RowRuns& runs) {
  RowRuns all = runs;
  int64_t taken = 0;
  for (const RowRun& run : runs) taken += run.count;
  all.push_back({taken, rows() - taken});
  std::vector<PackedMatrix> slices;
  for (const auto& [first, count] : all) {
    int64_t start = 0;
    for (const PackedMatrix& part : parts) {
      const int64_t from = std::max(first, start);
      const int64_t to = std::min(first + count, start + part.rows);
      if (from < to) slices.push_back(slice_rows(part, from - start, to - from));
      start += part.rows;
    }
  }
  parts = std::move(slices);
  if (!bias.empty()) bias = reordered(bias, all);
}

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
  return finite_floats(index_.find(weight_name(role, layer)));
}

std::vector<float> WeightLoader::bias(TensorRole role, int layer) const {
  const std::string name = tensor_name(role, layer) + ".bias";
  return index_.has(name) ? finite_floats(index_.find(name)) : std::vector<float>();
}

StoredProjection WeightLoader::read(int layer, std::initializer_list<TensorRole> parts,
                                    std::vector<float> norm) const {
  StoredProjection stored = {std::move(norm)};
  for (const TensorRole role : parts) {
    const std::string name = weight_name(role, layer);
    stored.append({.parts = {index_.find(name).read()},
                   .bias = bias(role, layer),
                   .names = name,
                   .rotated = spec_.rotation.tensors.contains(name)});
  }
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
  Projection projection = {upload(stored.norm), spec_.norm_eps, weights, upload(stored.bias)};
  if (!stored.rotated) return projection;
  projection.rotation = spec_.rotation.size;
  if (!spec_.rotation.signs.empty()) {
    const auto [signs, added] = signs_.try_emplace(weights.cols());
    if (added) signs->second = upload(spec_.rotation.signs.at(weights.cols()));
    projection.signs = signs->second;
  }
  return projection;
}

}  // namespace packdot
