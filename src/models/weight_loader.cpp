#include "models/weight_loader.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "families/tensor_table.h"
#include "formats/quantizers.h"
#include "io/input_file.h"
#include "models/cache_scale.h"
#include "runtime/transfer.h"

namespace packdot {

void Projection::add(ProgramBuilder& builder, const Tensor& x, const Tensor& y, Ending ending,
                     Activation activation) const {
  const ProgramBuilder::Scope scope(builder);
  const Tensor own = rest.empty() ? y : y.slice_cols(0, weights.rows());
  const Tensor input = columns.tensor() ? builder.temporary(x.rows, x.cols, x.type) : x;
  if (columns.tensor()) builder.add(GatherCols{x, columns, input});
  builder.add(Linear{.x = input,
                     .weights = weights,
                     .y = own,
                     .norm = {norm, eps},
                     .bias = bias,
                     .swiglu = ending == Ending::SwiGlu,
                     .residual = ending == Ending::Added ? own : Tensor(),
                     .activations = activations,
                     .rotation = rotation,
                     .signs = signs,
                     .activation = activation});
  for (const Projection& later : rest)
    later.add(builder, x, y.slice_cols(own.cols, y.cols - own.cols), ending);
}

int64_t StoredProjection::rows() const {
  int64_t rows = 0;
  for (const PackedMatrix& part : parts) rows += part.rows;
  return rows;
}

void StoredProjection::append(const StoredProjection& more) {
  check(parts.empty() || rotated == more.rotated,
        "a Hadamard rotation of only some of {} and {} is not supported", fmt::join(names, ", "),
        fmt::join(more.names, ", "));
  rotated = more.rotated;
  names.insert(names.end(), more.names.begin(), more.names.end());
  if (!more.bias.empty()) {
    bias.resize(rows());
    bias.insert(bias.end(), more.bias.begin(), more.bias.end());
  }
  parts.insert(parts.end(), more.parts.begin(), more.parts.end());
  columns.insert(columns.end(), more.columns.begin(), more.columns.end());
  if (!bias.empty()) bias.resize(rows());
}

void StoredProjection::reorder(const RowRuns& runs) {
  RowRuns all = runs;
  int64_t taken = 0;
  for (const RowRun& run : runs) taken += run.count;
  all.push_back({taken, rows() - taken});
  std::vector<PackedMatrix> slices;
  decltype(columns) orders;
  for (const auto& [first, count] : all) {
    int64_t start = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      const PackedMatrix& part = parts[i];
      const int64_t from = std::max(first, start);
      const int64_t to = std::min(first + count, start + part.rows);
      if (from < to) {
        slices.push_back(slice_rows(part, from - start, to - from));
        orders.push_back(columns[i]);
      }
      start += part.rows;
    }
  }
  parts = std::move(slices);
  columns = std::move(orders);
  if (!bias.empty()) bias = reordered(bias, all);
}

StoredProjection StoredProjection::split(int64_t count) {
  StoredProjection later = {norm,
                            {parts.begin() + count, parts.end()},
                            {columns.begin() + count, columns.end()},
                            {},
                            names,
                            rotated};
  parts.resize(count);
  columns.resize(count);
  if (!bias.empty()) {
    later.bias.assign(bias.begin() + rows(), bias.end());
    bias.resize(rows());
  }
  return later;
}

std::vector<float> StoredProjection::norm_of(size_t part) const {
  std::vector<float> sorted = norm;
  for (size_t c = 0; columns[part] && c < norm.size(); ++c) sorted[c] = norm[(*columns[part])[c]];
  return sorted;
}

std::span<float> StoredProjection::bias_of(size_t part) {
  int64_t first = 0;
  for (size_t i = 0; i < part; ++i) first += parts[i].rows;
  return bias.empty() ? std::span<float>() : std::span(bias).subspan(first, parts[part].rows);
}

/// Reading all rows would slow every load. An outlier among the others is an error in a run.
std::vector<float> StoredProjection::sampled_sizes(size_t part) {
  constexpr int kSamples = 16;
  std::vector<float> sizes = output_sizes(parts[part], kSamples, norm_of(part), 1);
  sizes.push_back(largest_magnitude(bias_of(part)));
  return sizes;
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

StoredProjection WeightLoader::read_one(int layer, TensorRole role, bool sorted) const {
  const std::string name = weight_name(role, layer);
  const CheckpointTensor& tensor = index_.find(name);
  sorted = sorted && tensor.read_sorted;
  SortedMatrix own = sorted ? tensor.read_sorted() : SortedMatrix{tensor.read()};
  return {.parts = {own.matrix},
          .columns = {sorted ? std::make_shared<std::vector<int32_t>>(std::move(own.columns))
                             : nullptr},
          .bias = bias(role, layer),
          .names = {name},
          .rotated = spec_.rotation.tensors.contains(name)};
}

StoredProjection WeightLoader::read(int layer, std::initializer_list<TensorRole> parts,
                                    std::vector<float> norm) const {
  StoredProjection stored = {std::move(norm)};
  for (const TensorRole role : parts) stored.append(read_one(layer, role, true));
  return stored;
}

StoredProjection WeightLoader::read_plain(int layer, std::initializer_list<TensorRole> parts,
                                          std::vector<float> norm) const {
  StoredProjection stored = {std::move(norm)};
  for (const TensorRole role : parts) stored.append(read_one(layer, role, false));
  return stored;
}

Buffer WeightLoader::upload_columns(const std::vector<int32_t>& columns, int64_t rows) {
  nbytes_ += columns.size() * sizeof(int32_t);
  return to_device(device(), columns, rows);
}

Buffer WeightLoader::upload(const std::vector<float>& values, int64_t rows) {
  if (values.empty()) return {};
  nbytes_ += values.size() * sizeof(float);
  return to_device(device(), values, rows);
}

Buffer WeightLoader::upload_once(const std::vector<float>& values) {
  const auto [buffer, added] = shared_.try_emplace({member_, values});
  if (added) buffer->second = upload(values);
  return buffer->second;
}

Projection WeightLoader::upload(StoredProjection&& given, int experts) {
  StoredProjection stored = std::move(given);
  const auto order = stored.columns.front();
  const auto other = std::ranges::find_if(
      stored.columns, [&](const auto& each) { return !same_order(each, order); });
  StoredProjection later = stored.split(other - stored.columns.begin());
  const Device& holder =
      placements_.empty() ? device_ : placements_[member_].device_for(stored.names.front());
  const Matrix weights = about(fmt::format("tensor {}", fmt::join(stored.names, ", ")), [&] {
    return holder.load(stored.parts, {.finite = true, .experts = experts});
  });
  nbytes_ += weights.nbytes();
  names_[&weights.data()] = stored.names;
  Projection projection = {upload(stored.norm_of(0)), spec_.norm_eps, weights, upload(stored.bias)};
  if (order) projection.columns = upload_columns(*order, 1);
  if (!later.parts.empty()) projection.rest.push_back(upload(std::move(later)));
  if (!stored.rotated) return projection;
  projection.rotation = spec_.rotation.size;
  if (!spec_.rotation.signs.empty())
    projection.signs = upload_once(spec_.rotation.signs.at(weights.cols()));
  return projection;
}

}  // namespace packdot
