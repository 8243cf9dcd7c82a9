#include "families/streamed.h"

#include "ops/op.h"

namespace packdot {
namespace {

constexpr int kMostStreams = 16;
constexpr int kLongestNgram = 8;
constexpr int kMostTaps = 16;

void import_ngrams(HfConfig& config) {
  const Fields& fields = config.fields;
  const nlohmann::json* layers = fields.find("ple_layer_ids");
  if (layers == nullptr || layers->empty()) return;
  check(layers->is_array() && layers->size() == 1 && layers->front().is_number_unsigned() &&
            layers->front() >= 1 && layers->front() <= fields.count("num_hidden_layers"),
        "ple_layer_ids must name one layer, counted from 1");
  const int32_t layer = layers->front().get<int32_t>() - 1;
  const int64_t longest = fields.count("ngram_size", 3, 2);
  const int64_t heads = fields.count("heads_per_ngram", 8);
  const nlohmann::json* end = fields.find("eos_token_id");
  if (end != nullptr && end->is_array() && !end->empty()) end = &end->front();
  check(end != nullptr && end->is_number_unsigned() && *end < config.vocabulary,
        "the table of n-grams needs an eos_token_id");
  config.set("ple.layers", std::vector{layer});
  config.set_count("ple.ngram_size", longest);
  config.set_count("ple.heads_per_ngram", heads);
  config.set_count("ple.conv_kernel", fields.count("ple_conv_kernel_size", 4));
  config.set_count("ple.eos_token_id", end->get<int64_t>());
  config.set_count(
      "embedding_length_per_layer_input",
      fields.count("ple_embed_dim", fields.count("hidden_size")) / ((longest - 1) * heads));
  const std::string stem = fmt::format("model.layers.{}.ple.ple_embedding.", layer);
  config.constants = {{stem + "layer_multipliers", "ple.layer_multipliers"},
                      {stem + "ngram_heads_offsets", "ple.head_offsets"},
                      {stem + "ngram_heads_vocab_sizes", "ple.head_vocab_sizes"}};
}

void describe_ngrams(SpecReader& model) {
  const Declarations& keys = model.keys;
  const std::vector<int64_t> layers = keys.integers("ple.layers");
  if (layers.empty()) return;
  check(layers.size() == 1 && layers[0] >= 0 && layers[0] < model.spec.layers,
        "ple.layers must name one layer");
  NgramSpec& ngrams = model.spec.ngrams;
  ngrams = {
      .layer = static_cast<int>(layers[0]),
      .longest = keys.count("ple.ngram_size", kLongestNgram),
      .heads_each = keys.count("ple.heads_per_ngram", kMostHeads),
      .row_width = keys.count("embedding_length_per_layer_input", SpecReader::kMostWidth),
      .taps = keys.count("ple.conv_kernel", kMostTaps),
      .end_token = static_cast<int>(std::min<double>(keys.real("ple.eos_token_id"), INT32_MAX)),
      .multipliers = keys.integers("ple.layer_multipliers"),
      .offsets = keys.integers("ple.head_offsets"),
      .sizes = keys.integers("ple.head_vocab_sizes")};
  check(ngrams.longest > 1 && ngrams.taps > 1,
        "ple.ngram_size and ple.conv_kernel must be at least 2");
  check(std::holds_alternative<DeltaNetSpec>(model.spec.layer_specs[ngrams.layer].mixer),
        "the table of n-grams must come before a layer with DeltaNet");
  keys.ignore({"ple.image_token_id"});
  model.spec.hf_names[TensorRole::LayerEmbeddings] =
      fmt::format("model.layers.{}.ple.ple_embedding.ngram_embedding", ngrams.layer);
}

void describe_index(SpecReader& model) {
  ModelSpec& spec = model.spec;
  const std::vector<int64_t> ratios = model.keys.integers("attention.compress_ratios");
  check(std::ssize(ratios) >= spec.layers,
        "attention.compress_ratios must have a number for each of the {} layers", spec.layers);
  for (int i = 0; i < spec.layers; ++i) {
    auto* attention = std::get_if<AttentionSpec>(&spec.layer_specs[i].mixer);
    if (attention == nullptr) continue;
    IndexSpec& index = attention->index = model.index(*attention);
    // llama.cpp's converter writes that beside a transformers which has renamed these layers.
    check(
        ratios[i] != 0,
        "attention.compress_ratios is 0 for layer {}, so the file does not say how its index pools "
        "keys: run or convert the model's folder, which tells",
        i);
    check(ratios[i] > 0 && 8 % ratios[i] == 0 && index.chosen % ratios[i] == 0,
          "layer {} pools {} tokens in its index; that must be 1, 2, 4 or 8, and divide the budget "
          "of {}",
          i, ratios[i], index.chosen);
    index.pooled = static_cast<int>(ratios[i]);
    index.chosen /= index.pooled;
  }
}

}  // namespace

void import_streamed(HfConfig& config) {
  const Fields& fields = config.fields;
  import_hybrid(config, true);
  config.write_rope_sections();
  config.set_count("hyper_connection.count", fields.count("hc_count", 4));
  config.set_count("hyper_connection.low_rank", fields.count("hc_lowrank", 320));
  fields.expect("indexer_kv_heads", 1);
  config.set_count("attention.indexer.head_count", fields.count("indexer_n_heads"));
  config.set_count("attention.indexer.key_length", fields.count("indexer_head_dim", 256));
  config.set_count("attention.indexer.top_k", fields.count("indexer_budget", 2048));
  const int64_t interval = fields.count("full_attention_interval", 4);
  const nlohmann::json* types = fields.find("layer_types");
  std::vector<uint32_t> ratios;
  for (int64_t i = 0; i < fields.count("num_hidden_layers"); ++i) {
    const bool attends =
        types != nullptr ? (*types)[i] != "linear_attention" : (i + 1) % interval == 0;
    ratios.push_back(attends ? fields.count("indexer_compress_ratio", 4) : 0);
  }
  config.set("attention.compress_ratios", ratios);
  config.renames = {{".q_layernorm.", ".q_norm."}, {".k_layernorm.", ".k_norm."}};
  import_ngrams(config);
}

void import_streamed_experts(HfConfig& config) {
  import_streamed(config);
  import_hybrid_experts(config);
  if (!config.fields.flag("norm_topk_prob", true)) config.set("expert_weights_norm", false);
}

void describe_streamed(SpecReader& model, const FeedForwardSpec& feed_forward, bool sigmoid_gate) {
  const Declarations& keys = model.keys;
  describe_hybrid(
      model,
      {.order = HeadOrder::Tiled, .sigmoid_gate = keys.flag("ssm.sigmoid_gate", sigmoid_gate)},
      feed_forward);
  model.spec.mtp_layer.reset();  // its head has streams too
  model.spec.streams = {keys.count("hyper_connection.count", kMostStreams),
                        keys.count("hyper_connection.low_rank", SpecReader::kMostWidth)};
  check(model.spec.streams.count > 1, "hyper_connection.count must be at least 2");
  describe_index(model);
  describe_ngrams(model);
}

}  // namespace packdot
