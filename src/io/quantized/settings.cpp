#include "io/quantized/settings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/json_fields.h"
#include "core/names.h"
#include "io/input_file.h"

namespace packdot::quantized {
namespace {

using Json = nlohmann::json;

/// In lower case.
std::string one_of(const Fields& fields, const char* key,
                   const std::vector<std::string_view>& supported,
                   const std::optional<std::string>& fallback = {}) {
  const std::string stated = fields.text(key, fallback);
  check(std::ranges::count(supported, lower_case(stated)) > 0,
        "{} {:.100} is not supported, only {}", key, stated, fmt::join(supported, ", "));
  return lower_case(stated);
}

int bits_of(const Fields& fields, const char* key, const std::vector<int>& supported) {
  const int64_t bits = fields.count(key);
  check(std::ranges::count(supported, bits) > 0, "{} {} is not supported, only {}", key, bits,
        fmt::join(supported, ", "));
  return static_cast<int>(bits);
}

void refuse_any(const Fields& fields, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const Json* value = fields.find(key);
    check(value == nullptr || *value == false || value->empty(), "{} is not supported", key);
  }
}

int64_t group_of(const Fields& fields) {
  return std::max<int64_t>(fields.count("group_size", -1, -1), 0);
}

void add_tile(const Fields& fields, const char* key, Settings& settings) {
  const Json* sizes = fields.find(key);
  if (sizes == nullptr) return;
  const auto is_size = [](const Json& size) {
    return size.is_number_unsigned() && size > 0 && size <= INT32_MAX;
  };
  check(sizes->is_array() && sizes->size() == 2 && is_size((*sizes)[0]) && is_size((*sizes)[1]),
        "{} must be two sizes", key);
  settings.tiles.insert(settings.tiles.begin(), {(*sizes)[0], (*sizes)[1]});
}

void read_gptq_settings(const Fields& fields, Settings& settings) {
  settings.codes = {bits_of(fields, "bits", {4, 8}), group_of(fields)};
  const char* key = fields.find("checkpoint_format") != nullptr ? "checkpoint_format" : "format";
  settings.zeros_less_one = one_of(fields, key, {"gptq", "gptq_v2"}, "gptq") == "gptq";
  one_of(fields, "pack_dtype", {"int32"}, "int32");
  refuse_any(fields, {"is_marlin_format", "rotation", "adapter"});
}

void read_awq_settings(const Fields& fields, Settings& settings) {
  settings.codes = {bits_of(fields, "bits", {4}), group_of(fields)};
  for (const char* key : {"version", "format"}) one_of(fields, key, {"gemm"}, "gemm");
  check(fields.flag("zero_point", true), "AWQ without zero_point is not supported");
}

void read_compressed_format(const Fields& fields) {
  one_of(fields, "format",
         {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
          "nvfp4-pack-quantized", "mixed-precision", "dense"},
         "dense");
}

void read_compressed_tensors(const Fields& fields, Settings& settings) {
  read_compressed_format(fields);
  refuse_any(fields, {"transform_config"});
  if (fields.find("sparsity_config") != nullptr)
    about("sparsity_config",
          [&] { one_of(fields.object("sparsity_config"), "format", {"dense"}, "dense"); });
  const Json* groups = fields.find("config_groups");
  for (const Json& entry : groups != nullptr ? *groups : Json::object()) {
    const Fields group(entry);
    read_compressed_format(group);
    if (group.find("weights") == nullptr) continue;
    const Fields weights = group.object("weights");
    const bool integer = one_of(weights, "type", {"int", "float"}, "int") == "int";
    const int bits = bits_of(weights, "num_bits", {4, 8});
    check(integer || bits == 8 || group_of(weights) == 16,
          "FP4 in groups other than NVFP4's 16 is not supported");
    add_tile(weights, "block_structure", settings);
    if (group_of(weights) > 0) settings.tiles.push_back({1, group_of(weights)});
    settings.int8_activations |= integer && bits == 8 && group.find("input_activations") != nullptr;
  }
}

Settings::Codes mlx_codes(const Fields& fields) {
  one_of(fields, "mode", {"affine"}, "affine");
  return {bits_of(fields, "bits", {1, 2, 4, 8}), fields.count("group_size")};
}

}  // namespace

Settings::Settings(const Json& config) {
  const Fields fields(config);
  // MLX names no method, and ModelOpt's own file has only this key.
  const std::string name =
      fields.find("quant_algo") != nullptr
          ? "modelopt"
          : one_of(
                fields, "quant_method",
                {"gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "modelopt", "mlx",
                 "mxfp4"},
                config.contains("group_size") ? std::optional<std::string>("mlx") : std::nullopt);
  about(name, [&] {
    if (name == "gptq") {
      method = Method::Gptq;
      read_gptq_settings(fields, *this);
    } else if (name == "awq") {
      method = Method::Awq;
      read_awq_settings(fields, *this);
    } else if (name == "compressed-tensors") {
      method = Method::CompressedTensors;
      read_compressed_tensors(fields, *this);
    } else if (name == "modelopt") {
      method = Method::ModelOpt;
      one_of(fields, "quant_algo",
             {"nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "fp8_pb_wo",
              "mixed_precision"});
    } else if (name == "mxfp4") {
      method = Method::Mxfp4;
    } else if (name == "mlx") {
      method = Method::Mlx;
      codes = mlx_codes(fields);
      for (const auto& [module, own] : config.items()) {
        if (own.is_object()) exceptions[module] = mlx_codes(Fields(own));
      }
    } else {
      method = Method::Fp8;
      one_of(fields, "fmt", {"e4m3", "float8_e4m3fn"}, "e4m3");
      add_tile(fields, "weight_block_size", *this);
    }
  });
}

}  // namespace packdot::quantized
