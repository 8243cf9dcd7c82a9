#include "io/hf_conversions.h"

#include "families/tensor_table.h"

#include <algorithm>
#include <cmath>

#include "core/memory.h"
#include "formats/slices.h"
#include "io/input_file.h"
#include "io/sorted_columns.h"

namespace packdot {
namespace {

std::vector<int64_t> spelled_out(const RowRuns& runs) {
  std::vector<int64_t> all;
  for (const auto& [first, count] : runs) {
    for (int64_t i = 0; i < count; ++i) all.push_back(first + i);
  }
  return all;
}

/// Runs of columns take each once.
CheckpointTensor packed_along(CheckpointTensor tensor, size_t axis, const RowRuns& runs) {
  const std::vector<int64_t> taken = spelled_out(runs);
  tensor.nbytes = tensor.nbytes / tensor.shape[axis] * taken.size();
  tensor.shape[axis] = std::ssize(taken);
  if (tensor.read_sorted) {
    return with_sorted_columns(tensor, [=, read = tensor.read_sorted] {
      SortedMatrix sorted = read();
      if (axis == 0) return SortedMatrix{gather_rows(sorted.matrix, taken), sorted.columns};
      std::vector<int32_t> places(taken.size());
      for (int32_t c = 0; c < std::ssize(taken); ++c) places[taken[c]] = c;
      for (int32_t& col : sorted.columns) col = places[col];
      return sorted;
    });
  }
  tensor.read = [=, read = std::move(tensor.read)] {
    if (axis == 0) return gather_rows(read(), taken);
    std::vector<ColumnRun> columns;
    for (const auto& [first, count] : runs) columns.push_back({first, count});
    return gather_cols(read(), columns);
  };
  return tensor;
}

CheckpointTensor taken_along(CheckpointTensor tensor, size_t axis, const RowRuns& runs) {
  if (known_format(tensor.type) && !is_float_type(tensor.type))
    return packed_along(std::move(tensor), axis, runs);
  const int64_t extent = tensor.shape[axis];
  const int64_t repeats = axis == 0 ? 1 : tensor.shape[0];
  const auto unit = static_cast<int64_t>(tensor.nbytes) / repeats / extent;
  tensor.shape[axis] = 0;
  for (const RowRun& run : runs) tensor.shape[axis] += run.count;
  tensor.nbytes = repeats * tensor.shape[axis] * unit;
  tensor.read = [=, read = std::move(tensor.read), shape = tensor.shape, bytes = tensor.nbytes] {
    PackedMatrix matrix = read();
    const std::shared_ptr<std::byte> copy = allocate_host(bytes);
    std::byte* to = copy.get();
    for (int64_t i = 0; i < repeats; ++i) {
      for (const auto& [first, count] : runs)
        to = std::copy_n(matrix.data.data() + (i * extent + first) * unit, count * unit, to);
    }
    matrix.rows = row_count(shape);
    matrix.cols = row_length(shape);
    matrix.data = {copy.get(), to};
    matrix.owner = copy;
    return matrix;
  };
  return tensor;
}

/// For a small tensor, which becomes f32.
CheckpointTensor mapped(CheckpointTensor tensor, float (*change)(float)) {
  tensor.type = "f32";
  tensor.read_sorted = {};
  tensor.nbytes = element_count(tensor.shape) * sizeof(float);
  tensor.read = [=, read = std::move(tensor.read), shape = tensor.shape] {
    std::vector<float> values = dequantize(read());
    std::ranges::transform(values, values.begin(), change);
    return quantize(values, row_count(shape), row_length(shape), Format::F32);
  };
  return tensor;
}

/// Turns RoPE's pairs (j, j + D/2) into neighbours.
RowRuns interleaved_halves(int64_t outputs, int64_t head_size) {
  RowRuns runs;
  for (int64_t first = 0; first < outputs; first += head_size) {
    const RowRuns own = parts_together(first, 2, std::vector<int64_t>(head_size / 2, 1));
    runs.insert(runs.end(), own.begin(), own.end());
  }
  return runs;
}

CheckpointTensor with_tiled_heads(CheckpointTensor tensor, TensorRole role,
                                  const DeltaNetSpec& spec) {
  using enum TensorRole;
  const auto tiled = [&](int64_t size, int64_t kept = 0) {
    return heads_in(HeadOrder::Tiled, spec, size, kept);
  };
  switch (role) {
    case QueryKeyValue:
    case Convolution:
      return with_rows(std::move(tensor), tiled(spec.head_size, 2 * spec.key_width()));
    case OutputGate: return with_rows(std::move(tensor), tiled(spec.head_size));
    case Beta:
    case Alpha:
    case AlphaBias:
    case DecayRates: return with_rows(std::move(tensor), tiled(1));
    case DeltaOutput: return taken_along(std::move(tensor), 1, tiled(spec.head_size));
    default: return tensor;
  }
}

}  // namespace

CheckpointTensor with_rows(CheckpointTensor tensor, const RowRuns& runs) {
  return taken_along(std::move(tensor), 0, runs);
}

CheckpointTensor with_cols(CheckpointTensor tensor, const RowRuns& runs) {
  return taken_along(std::move(tensor), 1, runs);
}

CheckpointTensor with_rows_of_each(CheckpointTensor tensor, int64_t count, const RowRuns& runs) {
  const int64_t cols = tensor.shape.back(), rows = row_count(tensor.shape) / count;
  RowRuns all;
  for (int64_t i = 0; i < count; ++i) {
    for (const RowRun& run : runs) all.push_back({i * rows + run.first, run.count});
  }
  tensor.shape = {count * rows, cols};
  tensor = with_rows(std::move(tensor), all);
  tensor.shape = {count, tensor.shape[0] / count, cols};
  return tensor;
}

CheckpointTensor transposed_stack(CheckpointTensor tensor) {
  if (!is_float_type(tensor.type))
    tensor = mapped(std::move(tensor), [](float value) { return value; });
  std::swap(tensor.shape[1], tensor.shape[2]);
  tensor.read = [read = std::move(tensor.read), shape = tensor.shape] {
    const PackedMatrix all = read();
    std::vector<PackedMatrix> parts;
    for (int64_t i = 0; i < shape[0]; ++i) {
      PackedMatrix part = slice_rows(all, i * shape[2], shape[2]);
      std::swap(part.rows, part.cols);
      part.transposed = true;
      parts.push_back(quantize(part, part.format));
    }
    return stack_rows(parts);
  };
  return tensor;
}

std::string pair_module_of(const TensorSpec& entry) {
  using enum TensorRole;
  const std::string parent = entry.hf_name.substr(0, entry.hf_name.rfind('.'));
  switch (entry.role) {
    case IndexQuery:
    case IndexKey: return parent + ".index_qk_proj";
    case Gate:
    case Up:
    case SharedGate:
    case SharedUp: return parent + ".gate_up_proj";
    default: return "";
  }
}

CheckpointTensor in_gguf_form(CheckpointTensor tensor, const TensorSpec& entry,
                              const ModelSpec& spec, bool centred_norms) {
  using enum TensorRole;
  const TensorRole role = entry.role;
  if (role == DecayRates) {
    tensor = mapped(std::move(tensor), [](float logarithm) { return -std::exp(logarithm); });
  } else if (tensor.shape.size() > entry.shape.size()) {
    tensor.shape = entry.shape;  // less an axis of 1
    tensor = mapped(std::move(tensor), [](float value) { return value; });
  } else if (centred_norms && info_of(role).is_norm() && role != DeltaNorm) {
    tensor = mapped(std::move(tensor), [](float weight) { return 1 + weight; });
  }
  if (entry.interleaved_head > 0)
    tensor =
        with_rows(std::move(tensor), interleaved_halves(entry.shape[0], entry.interleaved_head));
  const auto* mixer =
      entry.layer < 0 ? nullptr : std::get_if<DeltaNetSpec>(&spec.layer_specs[entry.layer].mixer);
  if (mixer == nullptr || mixer->order != HeadOrder::Tiled) return tensor;
  return with_tiled_heads(std::move(tensor), role, *mixer);
}

}  // namespace packdot
