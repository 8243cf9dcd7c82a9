#include <array>
#include <utility>

#include "core/json_fields.h"
#include "io/hf_extras.h"
#include "io/input_file.h"
#include "io/json_file.h"
#include "io/sampling_keys.h"

namespace packdot {
namespace {

/// The settings of transformers and llama.cpp that change an answer and that packdot lacks, each
/// with the value that turns it off.
constexpr std::pair<const char*, double> kForeignSettings[] = {
    {"bad_words_ids", 0},
    {"begin_suppress_tokens", 0},
    {"constraints", 0},
    {"dola_layers", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"exponential_decay_length_penalty", 0},
    {"force_words_ids", 0},
    {"forced_bos_token_id", -1},
    {"guidance_scale", 1},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"mirostat", 0},
    {"no_repeat_ngram_size", 0},
    {"num_beams", 1},
    {"penalty_alpha", 0},
    {"sequence_bias", 0},
    {"token_healing", 0},
    {"top_h", 0},
    {"typical_p", 1},
    {"watermarking_config", 0},
    {"xtc_probability", 0}};

void import_sampling(const Fields& fields, Metadata& metadata) {
  using namespace sampling_keys;
  for (const auto& [name, key] : {std::pair("temperature", kTemperature),
                                  {"top_p", kTopP},
                                  {"min_p", kMinP},
                                  {"repetition_penalty", kRepetitionPenalty},
                                  {"penalty_repeat", kRepetitionPenalty},
                                  {"presence_penalty", kPresencePenalty},
                                  {"frequency_penalty", kFrequencyPenalty}}) {
    if (fields.find(name) != nullptr) metadata.set(key, static_cast<float>(fields.number(name)));
  }
  for (const auto& [name, key] : {std::pair("top_k", kTopK),
                                  {"penalty_last_n", kPenaltyWindow},
                                  {"max_new_tokens", kMaxTokens}}) {
    if (fields.find(name) != nullptr)
      metadata.set(key, static_cast<int32_t>(fields.count(name, {}, -1)));
  }
  if (!fields.flag("do_sample", true)) metadata.set(kTemperature, 0.0F);
  if (const nlohmann::json* stop = fields.find("stop_strings"); stop != nullptr && !stop->empty()) {
    std::vector<std::string> strings;
    for (const nlohmann::json& each : *stop)
      strings.push_back(each);  // a lone one iterates as itself
    metadata.set(kStop, std::move(strings));
  }
  if (const nlohmann::json* ids = fields.find("suppress_tokens"); ids != nullptr && !ids->empty()) {
    metadata.set(kSuppressed, ids->get<std::vector<int32_t>>());
  }
  // These stay in the metadata, so that whatever samples refuses them, also after a conversion.
  for (const auto& [name, off] : kForeignSettings) {
    const nlohmann::json* value = fields.find(name);
    if (value == nullptr || value->empty() || *value == false || *value == off) continue;
    metadata.set(fmt::format("{}{}", kPrefix, name),
                 value->is_number_integer() ? Metadata::Value(value->get<int32_t>())
                 : value->is_number()       ? Metadata::Value(value->get<float>())
                                            : Metadata::Value(value->dump()));
  }
}

}  // namespace

void import_generation_config(const std::filesystem::path& folder, Metadata& metadata) {
  const std::filesystem::path path = folder / "generation_config.json";
  if (!is_present(path)) return;
  const nlohmann::json json = read_json_file(path);
  try {
    about(path.string(), [&] { import_sampling(Fields(json), metadata); });
  } catch (const nlohmann::json::exception& error) {
    fail("{} is malformed: {}", path.string(), error.what());
  }
}

}  // namespace packdot
