#include "io/hf_store.h"

#include <fmt/ranges.h>

#include "core/extent.h"
#include "io/hf_tensors.h"
#include "io/quantized/module.h"

namespace packdot {
namespace {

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

template <class Tensors>
Tensors with_text_names(const Tensors& stored, bool bare, const HfConfig& config) {
  Tensors tensors;
  for (const auto& [name, tensor] : stored) {
    std::string plain = text_name(name, bare);
    for (const auto& [from, to] : config.renames) {
      if (const size_t at = plain.find(from); at != std::string::npos)
        plain.replace(at, from.size(), to);
    }
    check(tensors.emplace(plain, tensor).second, "tensor {} is there under two names", plain);
  }
  return tensors;
}

}  // namespace

std::string text_name(const std::string& name, bool bare) {
  if (name.starts_with("model.language_model."))
    return "model" + name.substr(name.find('.', name.find('.') + 1));
  if (name.starts_with("language_model.")) return name.substr(name.find('.') + 1);
  return bare ? "model." + name : name;
}

HfStore::HfStore(const HfConfig& config, const quantized::Settings& quantization,
                 StoredTensors stored)
    : stored_(std::move(stored)), is_quantised_(config.quantization != nullptr) {
  for (const std::string& start : config.skipped) skip(start);
  const bool bare = is_bare_decoder(stored_);
  packed_ = with_text_names(quantized::take_matrices(quantization, stored_), bare, config);
  stored_ = with_text_names(stored_, bare, config);
  converted_by_mlx_ = std::ranges::any_of(stored_, [](const auto& entry) {
    return entry.first.ends_with(".conv1d.weight") && row_length(entry.second.shape) == 1;
  });
}

CheckpointTensor HfStore::find(const std::string& name, const std::optional<Shape>& shape) const {
  check(has(name), "tensor {} is missing", name);
  CheckpointTensor found = is_packed(name) ? packed_.at(name) : stored_.at(name).lazy();
  check(!shape || found.shape == shape,
        "tensor {} has the shape [{}], but config.json implies [{}]", name,
        fmt::join(found.shape, ", "), fmt::join(shape.value_or(Shape()), ", "));
  // Otherwise it would pass for a matrix that needs no scales.
  check(found.type != "f8_e4m3" || is_packed(name),
        "tensor {} is F8_E4M3, but config.json has no quantization_config", name);
  return found;
}

CheckpointTensor HfStore::take(const std::string& name, const std::optional<Shape>& shape) {
  CheckpointTensor tensor = find(name, shape);
  stored_.erase(name);
  packed_.erase(name);
  return tensor;
}

std::vector<uint64_t> HfStore::take_integers(const std::string& name) {
  check(stored_.contains(name), "tensor {} is missing", name);
  const StoredTensor tensor = std::move(stored_.extract(name).mapped());
  check(tensor.type == "i64" && tensor.shape.size() == 1, "tensor {} must be a vector of I64",
        name);
  const FileBytes stored = tensor.data.read();
  std::vector<uint64_t> values(tensor.shape[0]);
  std::ranges::copy(stored.bytes, std::as_writable_bytes(std::span(values)).begin());
  return values;
}

void HfStore::skip(const std::string& start) {
  const auto starts = [&](const auto& entry) { return entry.first.starts_with(start); };
  std::erase_if(stored_, starts);
  std::erase_if(packed_, starts);
}

bool HfStore::merge_tables(const std::string& embedding, const std::string& head) {
  const auto own = stored_.find(head);
  if (own == stored_.end()) return !has(head);
  if (is_packed(embedding)) return false;
  const auto [table, added] = stored_.emplace(embedding, own->second);
  if (!added && !same_bytes(table->second, own->second)) return false;
  stored_.erase(own);
  return true;
}

void HfStore::expect_no_others() const {
  const auto refuse = [](const std::string& name) {
    fail("tensor {} has no place in the model that config.json describes", name);
  };
  for (const auto& [name, tensor] : stored_) {
    // AutoGPTQ saves a bias even where the model has none.
    const bool idle = is_quantised_ && name.ends_with(".bias") && quantized::is_all_zero(tensor);
    if (!idle && !name.ends_with(".rotary_emb.inv_freq")) refuse(name);
  }
  if (!packed_.empty()) refuse(packed_.begin()->first);
}

}  // namespace packdot
