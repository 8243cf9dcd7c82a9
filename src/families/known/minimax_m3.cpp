#include "families/family.h"

namespace packdot {
namespace {

using Json = nlohmann::json;

/// Whether each layer's entry in a list is `name`, or a number other than 0.
std::vector<bool> flags_of(const Json& list, const char* name) {
  std::vector<bool> flags;
  for (const Json& entry : list) flags.push_back(entry.is_number() ? entry != 0 : entry == name);
  return flags;
}

/// The published folder has these settings in an object of their own, and transformers flat.
void import_index(HfConfig& config) {
  const Fields& fields = config.fields;
  const Fields own = fields.object_or_empty("sparse_attention_config");
  const auto setting = [&](const char* published, const char* flat, int64_t usual) {
    return own.count(published, fields.count(flat, usual, 0), 0);
  };
  config.set_count("attention.indexer.head_count",
                   setting("sparse_num_index_heads", "index_n_heads", 4));
  config.set_count("attention.indexer.key_length",
                   setting("sparse_index_dim", "index_head_dim", 128));
  config.set_count("attention.indexer.top_k",
                   setting("sparse_topk_blocks", "index_topk_blocks", 16));
  config.set_count("attention.indexer.block_size",
                   setting("sparse_block_size", "index_block_size", 128));
  config.set_count("attention.indexer.local_blocks",
                   setting("sparse_local_block", "index_local_blocks", 1));
  check(own.count("sparse_init_block", 0, 0) == 0 && own.text("sparse_score_type", "max") == "max",
        "sparse_attention_config must score blocks by their maximum, and force no first block");

  std::vector<bool> indexed(fields.count("num_hidden_layers"));
  if (fields.find("layer_types") != nullptr) {
    for (const Json& type : fields.list("layer_types")) {
      check(type == "full_attention" || type == "indexed_attention",
            "layer_types holds {:.100}, which is not supported", type.dump());
    }
    indexed = flags_of(fields.list("layer_types"), "indexed_attention");
  } else if (own.find("sparse_attention_freq") != nullptr) {
    indexed = flags_of(own.list("sparse_attention_freq"), "");
  }
  config.set("attention.indexer.types", indexed);
}

void import_minimax_m3(HfConfig& config) {
  const Fields& fields = config.fields;
  config.read_decoder({.context = 524288, .head_size = 128, .rotated = 1});
  // transformers reads partial_rotary_factor, and llama.cpp this.
  fields.expect("rotary_dim", config.metadata.real("minimax-m3.rope.dimension_count").value_or(0));
  config.read_clamped_activation();
  for (const char* key : {"use_qk_norm", "use_gemma_norm", "use_routing_bias", "norm_topk_prob"})
    check(fields.flag(key, true), "a model without {} is not supported", key);
  check(fields.text("qk_norm_type", "per_head") == "per_head", "qk_norm_type must be per_head");
  import_index(config);

  std::vector<bool> sparse;
  if (fields.find("moe_layer_freq") != nullptr)
    sparse = flags_of(fields.list("moe_layer_freq"), "");
  check(std::ranges::is_sorted(sparse), "moe_layer_freq must have the dense layers first");
  config.read_experts();
  config.read_sigmoid_experts(std::ranges::count(sparse, false), 2);
  const int64_t width = fields.count("intermediate_size");
  const int64_t shared = fields.count("shared_intermediate_size", 3072);
  check(shared % width == 0, "shared_intermediate_size must be a multiple of intermediate_size");
  fields.ignore({"n_shared_experts"});
  config.set_count("expert_shared_count", shared / width);
  config.set_count("expert_feed_forward_length", width);
  config.set_count("feed_forward_length", fields.count("dense_intermediate_size", 12288));

  config.centred_norms = true;
  config.skipped = {"vision_tower.",
                    "multi_modal_projector.",
                    "patch_merge_mlp.",
                    "model.vision_tower.",
                    "model.multi_modal_projector.",
                    "model.mtp.",
                    "language_model.model.mtp."};
  config.renames = {{".block_sparse_moe.e_score", ".mlp.gate.e_score"},
                    {".block_sparse_moe.", ".mlp."},
                    {".shared_experts.", ".shared_expert."},
                    {".self_attn.index_", ".self_attn.indexer."},
                    {".w1.", ".gate_proj."},
                    {".w3.", ".up_proj."},
                    {".w2.", ".down_proj."}};
}

void describe_minimax_m3(SpecReader& model) {
  const Declarations& keys = model.keys;
  ModelSpec& spec = model.spec;
  model.set_draft_layers_aside();
  AttentionSpec attention = model.attention(RopePairing::Halves, true);
  attention.qk_norm = true;
  spec.layer_specs.assign(spec.layers, {attention});
  model.add_sigmoid_experts();
  spec.activation = Activation::Clamped;

  IndexSpec index = model.index(attention);
  keys.expect("attention.indexer.head_count", attention.kv_heads);
  keys.expect("attention.indexer.block_size", kBlockTokens);
  if (keys.real("attention.indexer.local_blocks") > 0)
    index.local = keys.count("attention.indexer.local_blocks", index.chosen);
  // Older files have no list, and an index wherever they have experts.
  const std::vector<bool>* listed = keys.flags("attention.indexer.types");
  check(listed == nullptr || std::ssize(*listed) >= spec.layers,
        "attention.indexer.types must have a flag for each of the {} layers", spec.layers);
  for (int i = 0; i < spec.layers; ++i) {
    auto& [mixer, feed_forward] = spec.layer_specs[i];
    if (listed != nullptr ? (*listed)[i] : std::holds_alternative<ExpertsSpec>(feed_forward))
      std::get<AttentionSpec>(mixer).index = index;
  }
}

}  // namespace

Family minimax_m3_family() {
  return {.model_type = "minimax_m3_vl",
          .architecture = "minimax-m3",
          .import = import_minimax_m3,
          .describe = describe_minimax_m3,
          .has_experts = true,
          .text_model_type = "minimax_m3_vl_text",
          .defaults = R"({"rope_theta": 5000000})"};
}

}  // namespace packdot
