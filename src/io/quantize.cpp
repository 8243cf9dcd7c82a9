#include "packdot/quantize.h"

#include <algorithm>
#include <set>
#include <utility>

#include "families/family.h"
#include "families/tensor_table.h"
#include "formats/catalog.h"
#include "formats/group_rounder.h"
#include "formats/tensor_scale.h"
#include "formats/unpack.h"
#include "io/convert.h"
#include "io/gguf_types.h"
#include "io/importance.h"
#include "io/input_file.h"
#include "io/inputs.h"
#include "io/recipe.h"
#include "io/tensor_scales.h"
#include "packdot/adapter.h"

namespace packdot {
namespace {

/// Whether its codes serve a tensor of that type as they are.
bool keeps_codes(const CheckpointTensor& stored, Format format) {
  const std::optional<Format> own = known_format(stored.type);
  return own && !stored.read_sorted &&
         (own == format || (is_plain_fp8(*own) && is_plain_fp8(format)));
}

void check_conversions(const Checkpoint& source, const Checkpoint& result) {
  bool warned = false;
  for (size_t i = 0; i < source.tensors.size(); ++i) {
    const std::string& from = source.tensors[i].type;
    const std::string& to = result.tensors[i].type;
    if (keeps_codes(source.tensors[i], parse_format(to))) continue;
    check_writable(parse_format(to));
    if (is_float_type(from) || is_float_type(to) || !known_format(from) ||
        std::exchange(warned, true))
      continue;
    warn("requantising {} to {} loses more than starting from floats", from, to);
  }
}

/// So that a refusal need not wait for the embedding, the first layer is checked now. A table that
/// is narrow was asked for with `pure`, and gets only a warning.
void check_first_layer(const Checkpoint& source, const Checkpoint& result) {
  bool checked = false;
  for (size_t i = 0; i < source.tensors.size(); ++i) {
    const CheckpointTensor& tensor = source.tensors[i];
    const Format format = parse_format(result.tensors[i].type);
    const bool table = is_table(tensor.name);
    if (!is_low_bit(format) || (!table && std::exchange(checked, true))) continue;
    const PackedMatrix matrix = tensor.read();
    try {
      check_trained_for(matrix, format);
    } catch (const Error& error) {
      if (!table) fail_like(error, "tensor {}: {}", tensor.name, error.what());
      warn("tensor {} was not trained for {}, and loses much; without --pure it stays wider",
           tensor.name, format_info(format).name);
    }
  }
}

/// Without the tensors that only scale others, which reading has applied. The scales of activations
/// serve engines that round those to FP4 or FP8.
Checkpoint without_tensor_scales(Checkpoint model) {
  std::set<std::string> scales;
  for (const CheckpointTensor& tensor : model.tensors) {
    const std::string name = gguf::scale_name(tensor.name);
    if (tensor.shape.size() >= 2 && !name.empty())
      scales.insert({name, name.substr(0, name.rfind('.')) + ".input_scale"});
  }
  std::erase_if(model.tensors, [&](const CheckpointTensor& tensor) {
    return scales.contains(tensor.name) && !is_routing_scale(model, tensor.name);
  });
  return model;
}

/// Gives a `.scale` tensor to each matrix that keeps its own, or that is NVFP4 or FP8.
void add_tensor_scales(const Checkpoint& source, Checkpoint& result, int threads) {
  for (size_t i = 0, count = result.tensors.size(); i < count; ++i) {
    const CheckpointTensor& stored = *source.find(result.tensors[i].name);
    const Format format = parse_format(result.tensors[i].type);
    const std::string name = gguf::scale_name(stored.name);
    const bool kept = keeps_codes(stored, format);
    const bool needs_one = format == Format::NVFP4 || format == Format::F8_E4M3;
    const bool routes = is_routing_scale(source, name);
    if (name.empty() || stored.shape.size() < 2 ||
        !(needs_one || (kept && !routes && source.find(name) != nullptr)))
      continue;
    const int64_t experts = multiplier_count(stored);  // llama.cpp wants each expert's
    const auto read = [=] {
      const PackedMatrix matrix = stored.read();
      const std::vector<float> same(experts, kept ? 1 : tensor_scale(matrix, format, threads));
      return quantize(kept ? multipliers_of(matrix, experts).value_or(same) : same, 1, experts,
                      Format::F32);
    };
    const auto own = std::ranges::find(result.tensors, name, &CheckpointTensor::name);
    if (own == result.tensors.end()) {
      result.tensors.push_back({name, {experts}, "f32", uint64_t{4} * experts, read});
      continue;
    }
    // The router applies this one, so it takes over the matrix's multipliers.
    result.tensors[i].read = [weights = result.tensors[i].read, experts] {
      PackedMatrix matrix = weights();
      if (!multipliers_of(matrix, experts)) return matrix;
      if (stores_row_scales(matrix)) matrix.scales = {}, matrix.scale_type = DType::F16;
      matrix.multiplier = 1;
      return matrix;
    };
    check(own->shape == std::vector{experts}, "tensor {} must have a value for each expert", name);
    own->read = [read, routing = own->read] {
      std::vector<float> both = dequantize(read());
      std::ranges::transform(both, dequantize(routing()), both.begin(), std::multiplies());
      return quantize(both, 1, std::ssize(both), Format::F32);
    };
  }
}

}  // namespace

void check_readable(const Checkpoint& model) {
  for (const CheckpointTensor& tensor : model.tensors) {
    if (!known_format(tensor.type)) tensor.read();  // throws, naming the type
  }
}

/// A router or a convolution must stay exact, and only a known model says which tensors those are.
void check_known_model(const Checkpoint& model) {
  const auto architecture = model.metadata.text("general.architecture");
  check(architecture.has_value(), "the model's metadata has no general.architecture");
  const bool has_experts = family_of_architecture(*architecture).has_experts;
  for (const CheckpointTensor& tensor : model.tensors) {
    const RoleInfo* role = role_named(tensor.name);
    const bool known = role != nullptr && role->has_rank(tensor.shape.size()) &&
                       (has_experts || !role->of_experts());
    const bool drafts = tensor.name.find(".nextn.") != std::string::npos;
    check(tensor.shape.size() < 2 || known || drafts || (has_experts && is_bias(tensor.name)),
          "tensor {} has no place in a {} model{}", tensor.name, *architecture,
          has_experts ? "" : " without experts");
  }
}

Checkpoint convert_tensors(const Checkpoint& source, std::string_view type,
                           const QuantizeOptions& options, bool calibrated) {
  const bool weighted = !options.imatrix.empty();
  const auto importance = std::make_shared<const Importance>(
      weighted ? Importance(options.imatrix, source) : Importance());
  const auto convert_matrix = [options, importance](const CheckpointTensor& tensor,
                                                    PackedMatrix matrix, Format format) {
    return about("tensor " + tensor.name, [&] {
      if (matrix.format == format && !matrix.transposed) {
        check_finite(matrix, options.threads);
        return matrix;
      }
      if (!options.force && !is_table(tensor.name)) check_trained_for(matrix, format);
      const std::span<const float> columns = importance->of(tensor.name);
      return columns.empty() || !can_weigh_errors(format)
                 ? quantize(matrix, format, options)
                 : quantize_weighted(matrix, format, columns, options.threads);
    });
  };
  const auto convert = [convert_matrix](const CheckpointTensor& tensor, Format format) {
    // A table in shards may be too large to hold in floats. A tensor's scale needs all of it.
    if (!tensor.read_parts || format == Format::NVFP4 || is_plain_fp8(format))
      return convert_matrix(tensor, tensor.read(), format);
    std::vector<PackedMatrix> parts = tensor.read_parts();
    for (PackedMatrix& part : parts) part = convert_matrix(tensor, std::move(part), format);
    return stack_rows(parts);
  };
  const Checkpoint plain = without_tensor_scales(source);
  Checkpoint result = Recipe(type, options, weighted || calibrated).apply(plain, convert);
  if (weighted) result.inputs = hold_inputs({options.imatrix}, {result.inputs});
  check_conversions(plain, result);
  if (!options.force) check_first_layer(plain, result);
  add_tensor_scales(source, result, options.threads);
  return result;
}

Format main_format(std::string_view type) { return Recipe(type).format(); }

Checkpoint quantize(const Checkpoint& source, std::string_view type,
                    const QuantizeOptions& options) {
  const Recipe recipe(type);
  check_readable(source);
  // Tensors that the caller put together, under no architecture, are the caller's to choose.
  const bool is_model = source.inputs || source.metadata.text("general.architecture");
  if (is_model && !options.force) check_known_model(source);
  if (options.pure && !recipe.mixes()) warn("--pure does nothing with {}", type);
  if (options.group != QuantizeOptions().group && !format_info(recipe.format()).has_groups) {
    warn("the group does nothing with {}", type);
  }
  if (!options.imatrix.empty() && !can_weigh_errors(recipe.format()))
    warn("an importance matrix does nothing for {}", type);
  return convert_tensors(merge_adapters(source, options.threads), type, options);
}

Checkpoint quantize_base(Checkpoint source, std::string_view type, const QuantizeOptions& options) {
  std::vector<Adapter> adapters = std::exchange(source.adapters, {});
  Checkpoint result = quantize(source, type, options);
  result.adapters = std::move(adapters);
  return result;
}

}  // namespace packdot
