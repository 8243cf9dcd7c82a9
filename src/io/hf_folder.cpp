#include "io/hf_folder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "core/memory.h"
#include "io/hf_config.h"
#include "io/hf_extras.h"
#include "io/hf_tokenizer.h"
#include "io/inputs.h"
#include "io/safetensors.h"
#include "io/tokenizer_keys.h"

namespace packdot {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

/// Keeps little of either in memory.
bool same_bytes(const StoredTensor& a, const StoredTensor& b) {
  constexpr uint64_t kPiece = 16 << 20;
  bool same = a.data.size() == b.data.size();
  for (uint64_t at = 0; same && at < a.data.size(); at += kPiece) {
    same = as_text(a.data.slice(at, kPiece).read().bytes) ==
           as_text(b.data.slice(at, kPiece).read().bytes);
  }
  return same;
}

/// Interleaves the halves of each head's outputs, which turns RoPE's pairs (j, j + D/2) into
/// neighbours. The outputs are the rows of a weight, and the elements of a bias.
PackedMatrix interleaved(PackedMatrix matrix, int64_t outputs, int64_t head_size) {
  const std::shared_ptr<std::byte> copy = allocate_host(matrix.data.size());
  const int64_t size = std::ssize(matrix.data) / outputs;
  for (int64_t to = 0; to < outputs; ++to) {
    const int64_t in_head = to % head_size;
    const int64_t from = to - in_head + in_head / 2 + in_head % 2 * (head_size / 2);
    std::copy_n(matrix.data.data() + from * size, size, copy.get() + to * size);
  }
  matrix.data = {copy.get(), matrix.data.size()};
  matrix.owner = copy;
  return matrix;
}

/// Takes the tensors that a config calls for, and no others.
class Importer {
 public:
  Importer(const HfConfig& config, StoredTensors stored)
      : config_(config), stored_(std::move(stored)) {}

  std::vector<CheckpointTensor> import() && {
    const std::vector<int64_t> table = {config_.vocabulary, config_.width};
    const bool tied = config_.tied && merge_tables();
    take(kEmbedding, "token_embd.weight", table);
    for (int64_t layer = 0; layer < config_.layers; ++layer) take_layer(layer);
    take("model.norm.weight", "output_norm.weight", {config_.width});
    if (!tied) take(kHead, "output.weight", table);

    for (const auto& [name, tensor] : stored_) {
      check(name.ends_with(".rotary_emb.inv_freq"),
            "tensor {} has no place in the model that config.json describes", name);
    }
    return std::move(tensors_);
  }

 private:
  /// Tied tables may be saved under either name, or under both. Two that differ stay apart whatever
  /// the config says, as they do in transformers.
  bool merge_tables() {
    const auto head = stored_.find(kHead);
    if (head == stored_.end()) return true;
    const auto [embedding, added] = stored_.emplace(kEmbedding, head->second);
    if (!added && !same_bytes(embedding->second, head->second)) return false;
    stored_.erase(head);
    return true;
  }

  void take(const std::string& from, const std::string& to, const std::vector<int64_t>& shape,
            bool interleave = false) {
    const auto node = stored_.extract(from);
    check(!node.empty(), "tensor {} is missing", from);
    check(node.mapped().shape == shape,
          "tensor {} has the shape [{}], but config.json implies [{}]", from,
          fmt::join(node.mapped().shape, ", "), fmt::join(shape, ", "));
    CheckpointTensor& tensor = tensors_.emplace_back(node.mapped().lazy());
    tensor.name = to;
    if (!interleave) return;
    tensor.read = [read = std::move(tensor.read), outputs = shape[0], head = config_.head_size] {
      return interleaved(read(), outputs, head);
    };
  }

  void take_layer(int64_t layer) {
    const auto part = [&](const char* from, const char* to, const std::vector<int64_t>& shape,
                          bool bias = false, bool interleave = false) {
      const std::string source = fmt::format("model.layers.{}.{}", layer, from);
      const std::string target = fmt::format("blk.{}.{}", layer, to);
      take(source + ".weight", target + ".weight", shape, interleave);
      if (bias) take(source + ".bias", target + ".bias", {shape[0]}, interleave);
    };
    const HfConfig& c = config_;
    const bool llama = c.architecture == "llama";
    const int64_t queries = c.heads * c.head_size;
    const int64_t keys = c.kv_heads * c.head_size;
    part("input_layernorm", "attn_norm", {c.width});
    part("self_attn.q_proj", "attn_q", {queries, c.width}, c.qkv_bias, llama);
    part("self_attn.k_proj", "attn_k", {keys, c.width}, c.qkv_bias, llama);
    part("self_attn.v_proj", "attn_v", {keys, c.width}, c.qkv_bias);
    if (c.architecture == "qwen3") {
      part("self_attn.q_norm", "attn_q_norm", {c.head_size});
      part("self_attn.k_norm", "attn_k_norm", {c.head_size});
    }
    part("self_attn.o_proj", "attn_output", {c.width, queries}, c.output_bias);
    part("post_attention_layernorm", "ffn_norm", {c.width});
    part("mlp.gate_proj", "ffn_gate", {c.ffn_width, c.width}, c.ffn_bias);
    part("mlp.up_proj", "ffn_up", {c.ffn_width, c.width}, c.ffn_bias);
    part("mlp.down_proj", "ffn_down", {c.width, c.ffn_width}, c.ffn_bias);
  }

  const HfConfig& config_;
  StoredTensors stored_;
  std::vector<CheckpointTensor> tensors_;
};

CheckpointTensor vector_tensor(const std::string& name, std::span<const float> values) {
  PackedMatrix matrix = quantize(values, 1, std::ssize(values), Format::F32);
  return {name, {matrix.cols}, "f32", matrix.nbytes(), [matrix] { return matrix; }};
}

/// A tokenizer that cannot be read must not stop the commands that need none.
Metadata metadata_of(const fs::path& folder, const fs::path& tokenizer_folder,
                     const HfConfig& config) {
  Metadata metadata = config.metadata;
  import_model_card(folder, config.source_name, metadata);
  metadata.set(tokenizer_keys::kModel, std::string("none"));
  try {
    import_generation_config(folder, metadata);
    Metadata whole = metadata;
    if (const fs::path path = tokenizer_folder / "tokenizer.json"; is_present(path)) {
      import_tokenizer(path, config.vocabulary, whole);
    }
    return whole;
  } catch (const Error& error) {
    metadata.set(tokenizer_keys::kRefusal, std::string(error.what()));
    return metadata;
  }
}

}  // namespace

void refuse_weight_changes(const std::function<bool(const char*)>& has_file) {
  for (const char* file :
       {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    check(!has_file(file),
          "a PEFT adapter ({}) is not supported: merge it into the weights, or move "
          "it away to run the model without it",
          file);
  }
  check(!has_file("hadamard.json"), "Hadamard-rotated weights (hadamard.json) are not supported");
}

Checkpoint open_hf_folder(const fs::path& folder, const fs::path& tokenizer_folder) {
  about(folder.string(), [&] {
    refuse_weight_changes([&](const char* file) { return is_present(folder / file); });
  });
  const HfConfig config = read_hf_config(folder);
  Importer importer(config, read_safetensors_folder(folder, SafetensorsNames()));
  auto tensors = about(folder.string(), [&] { return std::move(importer).import(); });
  if (!config.rope_freqs.empty()) {
    tensors.push_back(vector_tensor("rope_freqs.weight", config.rope_freqs));
  }
  return {metadata_of(folder, tokenizer_folder, config), std::move(tensors),
          hold_inputs({}, {hold_folder(folder), hold_folder(tokenizer_folder),
                           hold_folder(tokenizer_folder / kTemplateFolder)})};
}

Metadata read_hf_metadata(const fs::path& folder) {
  return metadata_of(folder, folder, read_hf_config(folder));
}

}  // namespace packdot
