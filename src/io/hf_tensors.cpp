#include "io/hf_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "core/memory.h"
#include "families/family.h"
#include "families/tensor_table.h"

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

/// `read()` gives the matrix of each expert.
CheckpointTensor stacked(CheckpointTensor like, const TensorSpec& spec, uint64_t nbytes,
                         const auto& read) {
  like.shape = spec.shape;
  like.nbytes = nbytes;
  like.read = [read] { return stack_rows(read()); };
  return like;
}

class Importer {
 public:
  Importer(const HfConfig& config, StoredTensors stored)
      : config_(config), stored_(std::move(stored)) {}

  std::vector<CheckpointTensor> import() && {
    ModelSpec spec = spec_of(config_.metadata);
    spec.vocabulary = static_cast<int>(config_.vocabulary);
    spec.tied = config_.tied && merge_tables();
    for (const TensorSpec& tensor : tensor_table(spec)) {
      add(tensor, ".weight",
          tensor.shape.size() == 3 ? take_experts(tensor)
                                   : take(name_of(tensor.role, tensor.layer), tensor.shape));
      if (config_.biased.contains(tensor.role))
        add(tensor, ".bias", take(tensor.hf_name + ".bias", {tensor.shape[0]}));
    }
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
    const auto head = stored_.find(name_of(TensorRole::Head, -1));
    if (head == stored_.end()) return true;
    const auto [embedding, added] =
        stored_.emplace(name_of(TensorRole::Embedding, -1), head->second);
    if (!added && !same_bytes(embedding->second, head->second)) return false;
    stored_.erase(head);
    return true;
  }

  /// The alias that the folder has, or else the table's name. Stacked experts are no module's
  /// weight.
  std::string name_of(TensorRole role, int layer) const {
    const std::string prefix = layer < 0 ? "" : fmt::format("model.layers.{}.", layer);
    for (const auto& [aliased, alias] : config_.aliases) {
      if (aliased == role && stored_.contains(prefix + alias)) return prefix + alias;
    }
    const RoleInfo& info = info_of(role);
    return fmt::format("{}{}{}", prefix, info.hf_name, info.rank == 3 ? "" : ".weight");
  }

  CheckpointTensor find(const std::string& name, const std::vector<int64_t>& shape) const {
    const auto found = stored_.find(name);
    check(found != stored_.end(), "tensor {} is missing", name);
    check(found->second.shape == shape,
          "tensor {} has the shape [{}], but config.json implies [{}]", name,
          fmt::join(found->second.shape, ", "), fmt::join(shape, ", "));
    return found->second.lazy();
  }

  CheckpointTensor take(const std::string& name, const std::vector<int64_t>& shape) {
    CheckpointTensor tensor = find(name, shape);
    stored_.erase(name);
    return tensor;
  }

  /// A folder has a tensor for each expert, or one for all. That of the gates also has the ups.
  CheckpointTensor take_experts(const TensorSpec& spec) {
    const bool down = spec.role == TensorRole::ExpertDowns;
    const std::string name = name_of(down ? spec.role : TensorRole::ExpertGatesAndUps, spec.layer);
    if (!stored_.contains(name)) return take_each_expert(spec);
    if (down) return take(name, spec.shape);
    const int64_t rows = spec.shape[1];
    const int64_t half = spec.role == TensorRole::ExpertUps ? 1 : 0;
    const std::vector<int64_t> shape = {spec.shape[0], 2 * rows, spec.shape[2]};
    const CheckpointTensor both = half == 0 ? find(name, shape) : take(name, shape);
    return stacked(both, spec, both.nbytes / 2, [=] {
      const PackedMatrix all = both.read();
      std::vector<PackedMatrix> parts;
      for (int64_t first = half * rows; first < all.rows; first += 2 * rows)
        parts.push_back(slice_rows(all, first, rows));
      return parts;
    });
  }

  CheckpointTensor take_each_expert(const TensorSpec& spec) {
    const size_t dot = spec.hf_name.rfind('.');
    const auto each = std::make_shared<std::vector<CheckpointTensor>>();
    for (int64_t e = 0; e < spec.shape[0]; ++e) {
      const std::string name =
          fmt::format("{}.{}{}.weight", spec.hf_name.substr(0, dot), e, spec.hf_name.substr(dot));
      each->push_back(take(name, {spec.shape[1], spec.shape[2]}));
      check(each->back().type == each->front().type,
            "tensor {} is {}, but the first expert's is {}", name, each->back().type,
            each->front().type);
    }
    return stacked(each->front(), spec, each->front().nbytes * each->size(), [each] {
      std::vector<PackedMatrix> parts;
      for (const CheckpointTensor& expert : *each) parts.push_back(expert.read());
      return parts;
    });
  }

  void add(const TensorSpec& spec, const char* ending, CheckpointTensor tensor) {
    tensor.name = spec.name + ending;
    if (spec.interleaved_head > 0) {
      tensor.read = [read = std::move(tensor.read), outputs = spec.shape[0],
                     head = spec.interleaved_head] { return interleaved(read(), outputs, head); };
    }
    tensors_.push_back(std::move(tensor));
  }

  const HfConfig& config_;
  StoredTensors stored_;
  std::vector<CheckpointTensor> tensors_;
};

}  // namespace

std::vector<CheckpointTensor> import_hf_tensors(const HfConfig& config, StoredTensors stored) {
  return Importer(config, std::move(stored)).import();
}

}  // namespace packdot
