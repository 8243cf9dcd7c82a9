#include "packdot/quantize.h"

#include <algorithm>
#include <utility>

#include "families/family.h"
#include "families/tensor_table.h"
#include "formats/catalog.h"
#include "formats/tensor_scale.h"
#include "formats/unpack.h"
#include "io/convert.h"
#include "io/gguf_types.h"
#include "io/input_file.h"
#include "io/recipe.h"

namespace packdot {
namespace {

void warn_of_requantising(const Checkpoint& source, const Checkpoint& result) {
  const auto quantised = [](std::string_view type) {
    return !is_float_type(type) && known_format(type);
  };
  for (size_t i = 0; i < source.tensors.size(); ++i) {
    const std::string& from = source.tensors[i].type;
    const std::string& to = result.tensors[i].type;
    if (from == to || !quantised(from) || !quantised(to)) continue;
    return warn("requantising {} to {} loses more than starting from floats", from, to);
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

/// Gives each matrix that becomes NVFP4 the `.scale` tensor that holds its multiplier.
void add_tensor_scales(const Checkpoint& source, Checkpoint& result, int threads) {
  for (size_t i = 0; i < source.tensors.size(); ++i) {
    const CheckpointTensor& stored = source.tensors[i];
    const std::string name = gguf::scale_name(stored.name);
    if (name.empty() || result.tensors[i].type != "nvfp4" || stored.type == "nvfp4") continue;
    const int64_t count =
        stored.shape.size() == 3 ? stored.shape[0] : 1;  // llama.cpp wants each expert's
    CheckpointTensor scale = {
        name, {count}, "f32", static_cast<uint64_t>(count) * sizeof(float), [=] {
          PackedMatrix matrix = stored.read();
          const float kept = std::exchange(matrix.multiplier, 1.0F);
          const float multiplier = kept * tensor_scale(matrix, Format::NVFP4, threads);
          return quantize(std::vector(count, multiplier), 1, count, Format::F32);
        }};
    const auto old = std::ranges::find(result.tensors, name, &CheckpointTensor::name);
    (old != result.tensors.end() ? *old : result.tensors.emplace_back()) = std::move(scale);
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
    check(tensor.shape.size() < 2 || known || drafts, "tensor {} has no place in a {} model{}",
          tensor.name, *architecture, has_experts ? "" : " without experts");
  }
}

Checkpoint convert_tensors(const Checkpoint& source, std::string_view type,
                           const QuantizeOptions& options) {
  const auto convert = [options](const CheckpointTensor& tensor, Format format) {
    PackedMatrix matrix = tensor.read();
    return about("tensor " + tensor.name, [&] {
      if (matrix.format == format && !matrix.transposed) {
        check_finite(matrix, options.threads);
        return matrix;
      }
      if (!options.force && !is_table(tensor.name)) check_trained_for(matrix, format);
      // The `.scale` tensor stays in the checkpoint, so it must stay out of the codes.
      const float multiplier = std::exchange(matrix.multiplier, 1.0F);
      matrix = quantize(matrix, format, options);
      matrix.multiplier *= multiplier;
      return matrix;
    });
  };
  Checkpoint result = Recipe(type, options.pure).apply(source, convert, options.group);
  if (!options.force) check_first_layer(source, result);
  warn_of_requantising(source, result);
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
  if (options.group != QuantizeOptions().group && !has_zero_points(recipe.format())) {
    warn("the group does nothing with {}", type);
  }
  return convert_tensors(source, type, options);
}

}  // namespace packdot
