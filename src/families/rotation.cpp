#include "families/rotation.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "families/declarations.h"
#include "families/tensor_table.h"
#include "ops/op.h"

namespace packdot {
namespace {

void expect_text(const Declarations& keys, const char* key, std::string_view supported) {
  const std::string value = keys.text(key, "");
  check(value == supported, "prism.hadamard.{} is '{:.100}', but only {} is supported", key, value,
        supported);
}

std::map<int64_t, std::vector<float>> signs_of(const Declarations& keys) {
  const std::vector<int64_t> values = keys.integers("sign_values");
  std::map<int64_t, std::vector<float>> signs;
  auto next = values.begin();
  for (const int64_t width : keys.integers("sign_widths")) {
    check(width > 0 && width <= values.end() - next && !signs.contains(width),
          "prism.hadamard.sign_widths holds {} twice, or sign_values lacks as many", width);
    signs[width].assign(next, next + width);
    next += width;
  }
  check(!signs.empty() && next == values.end() &&
            std::ranges::all_of(values, [](int64_t sign) { return sign == 1 || sign == -1; }),
        "prism.hadamard.sign_values must have 1 or -1 for each column of sign_widths");
  return signs;
}

}  // namespace

RotationSpec rotation_of(const Metadata& metadata) {
  const Declarations keys(metadata, "prism.hadamard.");
  RotationSpec rotation;
  if (keys.has("version")) {
    const bool tied = keys.count("version", 2) == 2;
    keys.expect_flag("tied_output", tied);
    rotation.size = keys.count("block_size", kMaxRotation);
    check(std::has_single_bit<unsigned>(rotation.size),
          "prism.hadamard.block_size must be a power of two, not {}", rotation.size);
    expect_text(keys, "transform", "normalized-sylvester-walsh-hadamard");
    expect_text(keys, "axis", "input-last-dimension");
    if (keys.text("sign_mode", "") != "identity") {
      expect_text(keys, "sign_mode", "explicit");
      rotation.signs = signs_of(keys);
    }
    const std::string table = weight_name(TensorRole::Embedding);
    for (const std::string& name : keys.texts("weight_names")) rotation.tensors.insert(name);
    check(!rotation.tensors.empty() && !rotation.tensors.contains(table),
          "prism.hadamard.weight_names must name some weights, and not {}", table);
    for (const std::string& name : keys.texts("inverse_weight_names")) {
      check(name == table, "prism.hadamard.inverse_weight_names may hold only {}, not {:.100}",
            table, name);
      rotation.tensors.insert(name);
    }
    rotation.tied = tied;
    rotation.grouped_outputs = keys.flag("gdn_v_grouped", false);
  }
  keys.expect_no_others();
  return rotation;
}

void check_rotation(const ModelSpec& spec) {
  const RotationSpec& rotation = spec.rotation;
  if (rotation.size == 0) return;
  std::set<std::string> left = rotation.tensors;
  check(rotation.tied == (spec.tied && left.contains(weight_name(TensorRole::Embedding))),
        "prism.hadamard.version must be 2 if, and only if, a rotated embedding is the output head "
        "too");
  for (const TensorSpec& tensor : tensor_table(spec)) {
    const std::string name = weight_name(tensor.role, tensor.layer);
    if (left.erase(name) == 0) continue;
    check(info_of(tensor.role).is_projection() || tensor.role == TensorRole::Embedding,
          "a Hadamard rotation of {} is not supported", name);
    const int64_t width = tensor.shape.back();
    check(width % rotation.size == 0, "prism.hadamard.block_size is {}, but {} has {} columns",
          rotation.size, name, width);
    check(rotation.signs.empty() || rotation.signs.contains(width),
          "prism.hadamard.sign_widths lacks the {} of {}", width, name);
  }
  for (const std::string& name : left) {
    check(is_of_draft_layer(spec, name),
          "prism.hadamard.weight_names holds {:.100}, which the model lacks", name);
  }
}

}  // namespace packdot
