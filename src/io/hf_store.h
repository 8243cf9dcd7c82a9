#pragma once

#include "families/hf_config.h"
#include "io/quantized/import.h"

namespace packdot {

/// A tensor's name in a model that takes only text, and has a head. MLX nests that one level
/// deeper.
std::string text_name(const std::string& name, bool bare);

/// A folder's tensors, under the names that they have in transformers' model of the text alone.
/// Each is taken once, so that none is passed over.
class HfStore {
 public:
  using Shape = std::vector<int64_t>;

  HfStore(const HfConfig& config, const quantized::Settings& quantization, StoredTensors stored);

  /// MLX puts a convolution's taps before its one channel, and adds 1 to the norms as it does so.
  bool converted_by_mlx() const { return converted_by_mlx_; }
  bool has(const std::string& name) const { return stored_.contains(name) || is_packed(name); }
  bool is_packed(const std::string& name) const { return packed_.contains(name); }

  /// These two refuse another shape, unless none is given.
  CheckpointTensor find(const std::string& name, const std::optional<Shape>& shape) const;
  CheckpointTensor take(const std::string& name, const std::optional<Shape>& shape);
  std::vector<uint64_t> take_integers(const std::string& name);
  /// Drops those whose names start so.
  void skip(const std::string& start);

  /// Tied tables may be saved under either name, or under both. Two that differ stay apart whatever
  /// the config says, as they do in transformers. Returns whether only the embedding is left.
  bool merge_tables(const std::string& embedding, const std::string& head);
  void expect_no_others() const;

 private:
  StoredTensors stored_;
  quantized::Matrices packed_;
  bool is_quantised_;
  bool converted_by_mlx_ = false;
};

}  // namespace packdot
