#include "io/quantized/import.h"

#include <algorithm>

#include "io/quantized/methods.h"

namespace packdot::quantized {
namespace {

using Reader = CheckpointTensor (*)(Module&, const Settings&);

/// Null unless the tensor holds the codes of a matrix.
Reader reader_of(Method method, const StoredTensor& tensor) {
  const std::string_view name = tensor.name;
  if (name.ends_with(".qweight"))
    return method == Method::Gptq ? read_gptq : method == Method::Awq ? read_awq : nullptr;
  if (method == Method::Mxfp4) return name.ends_with("_blocks") ? read_mxfp4 : nullptr;
  if (method == Method::Mlx) return tensor.type == "u32" ? read_mlx : nullptr;
  if (name.ends_with(".weight_packed") && method == Method::CompressedTensors)
    return tensor.type == "u8" ? read_nvfp4 : read_packed_integers;
  if (!name.ends_with(".weight") && !name.ends_with("_proj")) return nullptr;
  if (tensor.type == "u8" && method == Method::ModelOpt) return read_nvfp4;
  if (tensor.type == "i8" && method == Method::CompressedTensors) return read_int8;
  return tensor.type == "f8_e4m3" ? read_fp8 : nullptr;
}

std::string weight_name_of(std::string name) {
  if (name.ends_with(".qweight")) return name.erase(name.rfind('q'), 1);
  return name.ends_with("_packed") || name.ends_with("_blocks") ? name.erase(name.rfind('_'))
                                                                : name;
}

bool is_needless(const StoredTensor& tensor) {
  constexpr std::array kEndings = {".input_scale",      ".input_global_scale",
                                   ".input_zero_point", ".input_scale_ub",
                                   "activation_scale",  ".q_scale",
                                   ".k_scale",          ".v_scale",
                                   ".kv_scale",         ".k_zero_point",
                                   ".v_zero_point"};
  const auto ends = [&](const char* ending) { return tensor.name.ends_with(ending); };
  return std::ranges::any_of(kEndings, ends) || (ends(".weight_zero_point") && is_all_zero(tensor));
}

}  // namespace

Matrices take_matrices(const Settings& settings, StoredTensors& stored) {
  if (settings.method == Method::None) return {};
  std::vector<std::pair<std::string, Reader>> found;
  for (const auto& [name, tensor] : stored) {
    if (const Reader reader = reader_of(settings.method, tensor))
      found.emplace_back(weight_name_of(name), reader);
  }
  Matrices matrices;
  bool rounds = false;
  for (const auto& [name, read] : found) {
    Module module(name, stored);
    matrices[name] = read(module, settings);
    check(!stored.contains(name), "tensor {} is there both packed and in floats", name);
    rounds = rounds || module.rounds_scales();
  }
  if (rounds) warn("the scales are stored in f32, and keep only the 11 bits of an f16");
  std::erase_if(stored, [](const auto& entry) { return is_needless(entry.second); });
  return matrices;
}

}  // namespace packdot::quantized
