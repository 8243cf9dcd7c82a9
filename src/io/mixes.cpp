#include "io/mixes.h"

#include <array>

#include "families/declarations.h"
#include "families/tensor_table.h"

namespace packdot {

std::span<const Mix> all_mixes() {
  static constexpr auto kMixes = std::to_array<Mix>({
      {MixId::Q2_K_S, "q2_k_s", Format::Q2_K},
      {MixId::Q2_K, "q2_k", Format::Q2_K},
      {MixId::Q3_K_S, "q3_k_s", Format::Q3_K},
      {MixId::Q3_K_M, "q3_k_m", Format::Q3_K},
      {MixId::Q3_K_L, "q3_k_l", Format::Q3_K},
      {MixId::IQ4_XS, "iq4_xs", Format::IQ4_XS},
      {MixId::Q4_K_S, "q4_k_s", Format::Q4_K},
      {MixId::Q4_K_M, "q4_k_m", Format::Q4_K},
      {MixId::Q5_K_S, "q5_k_s", Format::Q5_K},
      {MixId::Q5_K_M, "q5_k_m", Format::Q5_K},
  });
  return kMixes;
}

MixRules::MixRules(const Checkpoint& model, bool weighted)
    : tied_(model.find("output.weight") == nullptr), weighted_(weighted) {
  const std::string architecture = model.metadata.text("general.architecture").value_or("");
  const auto setting = [&](const char* key) { return model.metadata.integer(architecture + key); };
  layers_ = static_cast<int32_t>(setting(".block_count").value_or(0));
  const int64_t heads = setting(".attention.head_count").value_or(0);
  // Where layers differ, llama.cpp goes by the first.
  const std::string kv_key = architecture + ".attention.head_count_kv";
  const int64_t kv_heads = is_list(model.metadata.find(kv_key))
                               ? model.metadata.integers(kv_key).value_or(std::vector{heads}).at(0)
                               : model.metadata.integer(kv_key).value_or(heads);
  few_values_ = kv_heads > 0 && heads / kv_heads >= 4;
  is_70b_ =
      layers_ == 80 && (architecture == "qwen2" || (architecture == "llama" && kv_heads != heads));
  eight_experts_ = setting(".expert_count") == 8;
  has_mxfp4_experts_ = architecture == "gpt-oss";
}

std::optional<Format> MixRules::published_format(Format format,
                                                 const CheckpointTensor& tensor) const {
  if (!has_mxfp4_experts_ || is_float_type(format_info(format).name)) return std::nullopt;
  if (tensor.shape.size() == 3)
    return tensor.type == "mxfp4" ? std::optional(Format::MXFP4) : std::nullopt;
  return format == Format::MXFP4 ? std::optional(Format::Q8_0) : std::nullopt;
}

Format MixRules::format_of(const Mix& mix, std::string_view tensor) const {
  using enum TensorRole;
  if (is_head(tensor)) return Format::Q6_K;
  const RoleInfo* role = role_named(tensor);
  if (role == nullptr) return mix.format;
  switch (role->role) {
    case Key: return eight_experts_ ? Format::Q8_0 : mix.format;
    case Value:
    case QueryKeyValue:
    case DeltaInputs: {
      if (eight_experts_) return Format::Q8_0;
      const Format format = for_values(mix, layer_named(tensor));
      return is_70b_ && (format == Format::Q3_K || format == Format::Q4_K) ? Format::Q5_K : format;
    }
    case AttentionOutput: return for_output(mix);
    case Down:
    case ExpertDowns:
    case SharedDown: return for_down(mix, layer_named(tensor));
    default: return mix.format;
  }
}

/// The first and the last eighth of the layers, and every third between.
bool MixRules::favours(int64_t layer) const {
  return layer < layers_ / 8 || layer >= 7 * layers_ / 8 || (layer - layers_ / 8) % 3 == 2;
}

Format MixRules::for_values(const Mix& mix, int64_t layer) const {
  switch (mix.id) {
    case MixId::Q2_K_S: return few_values_ ? Format::Q4_K : mix.format;
    case MixId::Q2_K: return few_values_ ? Format::Q4_K : Format::Q3_K;
    case MixId::Q3_K_M: return layer < 2 ? Format::Q5_K : Format::Q4_K;
    case MixId::Q3_K_L: return Format::Q5_K;
    case MixId::IQ4_XS: return few_values_ ? Format::Q5_K : mix.format;
    case MixId::Q4_K_S: return layer < 4 ? Format::Q5_K : mix.format;
    case MixId::Q4_K_M:
    case MixId::Q5_K_M: return favours(layer) ? Format::Q6_K : mix.format;
    default: return mix.format;
  }
}

Format MixRules::for_output(const Mix& mix) const {
  if (eight_experts_)
    return mix.id == MixId::Q2_K_S || mix.id == MixId::Q3_K_L ? mix.format : Format::Q5_K;
  switch (mix.id) {
    case MixId::Q2_K: return Format::Q3_K;
    case MixId::Q3_K_M: return Format::Q4_K;
    case MixId::Q3_K_L: return Format::Q5_K;
    default: return mix.format;
  }
}

Format MixRules::for_down(const Mix& mix, int64_t layer) const {
  const bool early = layer < layers_ / 8;
  switch (mix.id) {
    case MixId::Q2_K_S: return early ? Format::Q4_K : mix.format;
    case MixId::Q2_K: return Format::Q3_K;
    case MixId::Q3_K_M: return layer < layers_ / 16 ? Format::Q5_K : Format::Q4_K;
    case MixId::Q3_K_L: return Format::Q5_K;
    case MixId::IQ4_XS: return early && !weighted_ ? Format::Q5_K : mix.format;
    case MixId::Q4_K_S: return early ? Format::Q5_K : mix.format;
    case MixId::Q4_K_M:
    case MixId::Q5_K_M: return favours(layer) ? Format::Q6_K : mix.format;
    default: return mix.format;
  }
}

std::optional<uint32_t> file_type_of(Format format) {
  switch (format) {
    case Format::F32: return 0;
    case Format::F16: return 1;
    case Format::Q4_0: return 2;
    case Format::Q4_1: return 3;
    case Format::Q8_0: return 7;
    case Format::Q5_0: return 8;
    case Format::Q5_1: return 9;
    case Format::Q2_K: return 21;
    case Format::Q3_K: return 11;
    case Format::Q4_K: return 14;
    case Format::Q5_K: return 16;
    case Format::Q6_K: return 18;
    case Format::IQ4_NL: return 25;
    case Format::IQ4_XS: return 30;
    case Format::BF16: return 32;
    case Format::TQ1_0: return 36;
    case Format::TQ2_0: return 37;
    case Format::MXFP4: return 38;
    case Format::NVFP4: return 39;
    case Format::Q1_0: return 40;
    case Format::Q2_0: return 41;
    case Format::F8_E4M3: return 42;
    case Format::IQ1_S: return 24;
    case Format::IQ1_M: return 31;
    case Format::IQ2_XXS: return 19;
    case Format::IQ2_XS: return 20;
    case Format::IQ2_S: return 29;
    case Format::IQ3_XXS: return 23;
    case Format::IQ3_S: return 26;
    default: return std::nullopt;
  }
}

}  // namespace packdot
