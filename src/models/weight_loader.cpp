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
  if (!lora || !builder.adapters) return add_base(builder, x, y, ending, activation);
  const ProgramBuilder::Scope scope(builder);
  const Tensor product = builder.temporary(x.rows, rows(), y.type, most_tokens);
  add_base(builder, x, product, Ending::Plain, {});
  builder.add(AddLora{.x = x,
                      .product = product,
                      .adapters = builder.adapters.slice_cols(0, x.rows),
                      .a = lora.a,
                      .b = lora.b,
                      .y = y,
                      .parts = lora.parts,
                      .norm = {columns.tensor() ? plain_norm : norm, eps},
                      .swiglu = ending == Ending::SwiGlu,
                      .activation = activation,
                      .residual = ending == Ending::Added ? y : Tensor()});
}

void Projection::add_base(ProgramBuilder& builder, const Tensor& x, const Tensor& y, Ending ending,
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

int64_t StoredProjection::rows() const { return first_row_of(parts.size()); }

int64_t StoredProjection::first_row_of(size_t part) const {
  int64_t first = 0;
  for (size_t i = 0; i < part; ++i) first += parts[i].rows;
  return first;
}

void StoredProjection::append(const StoredProjection& more) {
  check(parts.empty() || rotated == more.rotated,
        "a Hadamard rotation of only some of {} and {} is not supported", fmt::join(names, ", "),
        fmt::join(more.names, ", "));
  rotated = more.rotated;
  for (const auto& [tensor, row, gain] : more.origins)
    origins.push_back({static_cast<int32_t>(names.size()) + tensor, row, gain});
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
  if (!origins.empty()) origins = reordered(origins, all);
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
  if (bias.empty()) return {};
  return std::span(bias).subspan(first_row_of(part), parts[part].rows);
}

/// Reading all rows would slow every load. An outlier among the others is an error in a run.
std::vector<float> StoredProjection::sampled_sizes(size_t part) {
  constexpr int kSamples = 16;
  std::vector<float> sizes = output_sizes(parts[part], kSamples, norm_of(part), 1);
  sizes.push_back(largest_magnitude(bias_of(part)));
  return sizes;
}

void StoredProjection::scale(size_t part, float factor) {
  scale_weights(part, factor);
  for (float& value : bias_of(part)) value *= factor;
}

void StoredProjection::scale_weights(size_t part, float factor) {
  parts[part].multiplier *= factor;
  if (origins.empty()) return;
  for (RowOrigin& row : std::span(origins).subspan(first_row_of(part), parts[part].rows))
    row.gain *= factor;
}

WeightLoader::WeightLoader(const Checkpoint& checkpoint, const ModelSpec& spec,
                           const Device& device, std::span<Placement> placements,
                           const AdapterSet* adapters)
    : index_(checkpoint),
      spec_(spec),
      device_(device),
      placements_(placements),
      adapters_(adapters) {
  check(adapters != nullptr || checkpoint.adapters.empty(),
        "this use of a model needs its adapters merged: call merge_adapters");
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
          .rotated = spec_.rotation.tensors.contains(name),
          .origins = origins_of(info_of(role).of_experts() ? 0 : own.matrix.rows)};
}

std::vector<RowOrigin> WeightLoader::origins_of(int64_t rows) const {
  std::vector<RowOrigin> origins;
  if (adapters_ == nullptr || adapters_->size() == 0) return origins;
  for (int32_t row = 0; row < rows; ++row) origins.push_back({0, row});
  return origins;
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

LoraFactors WeightLoader::upload_lora(std::span<const std::string> names,
                                      std::span<const RowOrigin> origins, int64_t cols) {
  if (origins.empty()) return {};
  LoraFactors lora = LoraFactors::load(*adapters_, names, origins, cols, device());
  nbytes_ += lora.nbytes();
  return lora;
}

void WeightLoader::adapt_tied_head(Projection& head) {
  head.lora =
      upload_lora({{weight_name(TensorRole::Head)}}, origins_of(head.rows()), head.weights.cols());
}

Projection WeightLoader::upload(StoredProjection&& given, int experts) {
  LoraFactors lora = upload_lora(given.names, given.origins, given.parts.front().cols);
  Buffer plain_norm = lora && given.columns.front() ? upload(given.norm) : Buffer();
  Projection projection = upload_base(std::move(given), experts);
  projection.lora = std::move(lora);
  projection.plain_norm = std::move(plain_norm);
  return projection;
}

Projection WeightLoader::upload_base(StoredProjection stored, int experts) {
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
  if (!later.parts.empty()) projection.rest.push_back(upload_base(std::move(later), 0));
  if (!stored.rotated) return projection;
  projection.rotation = spec_.rotation.size;
  if (!spec_.rotation.signs.empty())
    projection.signs = upload_once(spec_.rotation.signs.at(weights.cols()));
  return projection;
}

}  // namespace packdot
