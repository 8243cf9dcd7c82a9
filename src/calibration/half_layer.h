// Runs one block of a model on residual streams that lie on the host.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "calibration/products.h"
#include "models/network.h"
#include "packdot/token.h"

namespace packdot::calibration {

/// Weights by their names.
using Weights = std::map<std::string, PackedMatrix>;

/// A model, and where it runs.
struct Subject {
  Checkpoint checkpoint;
  ModelSpec spec;
  Products products;
  int64_t chunk_length;  ///< a stream is sequences of this length, end to end

  PackedMatrix read(const std::string& name) const { return checkpoint.find(name)->read(); }
  /// The residual stream before the first layer.
  Floats embed(const PackedMatrix& table, std::span<const Token> tokens) const;
  /// RMS norm with the gains of a tensor.
  Floats normalize(const ConstFloatsRef& stream, const std::string& gains) const;
};

/// The mixer or the feed-forward of a layer.
class HalfLayer {
 public:
  /// The experts that tokens chose, and their shares, in a row for each token.
  struct Choices {
    Eigen::Matrix<int32_t, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> experts;
    Floats shares;
  };

  /// `index` counts both halves of every layer. It starts with Products::quick of the stored
  /// weights.
  HalfLayer(const Subject& subject, int index);

  /// The names of the matrices that take the normalised stream, and of those that add to it. A
  /// shared expert's come last.
  const std::vector<std::string>& inputs() const { return inputs_; }
  const std::vector<std::string>& outputs() const { return outputs_; }
  bool is_mixer() const { return is_mixer_; }
  /// Null unless it has experts.
  const ExpertsSpec* experts() const;

  const Weights& weights() const { return weights_; }
  void replace(const Weights& some);

  Floats normalize(const ConstFloatsRef& stream) const { return subject_.normalize(stream, norm_); }
  /// Adds its result to the stream. Without experts, `hidden` can get the input of the last
  /// product.
  void run(FloatsRef stream, Floats* hidden = nullptr);
  /// Only that product, and what it multiplies its result by.
  void add_output(FloatsRef stream, const Floats& hidden);
  float output_gain();
  Choices choose(const Floats& stream);

 private:
  using Block = std::variant<std::monostate, AttentionBlock, DeltaNetBlock, MlpBlock, ExpertsBlock>;

  const Block& loaded();
  /// Gives each chunk of `from` to `in` and runs the ops; then `after(first token)` takes the
  /// results.
  void for_each_chunk(const ConstFloatsRef& from, const Tensor& in, std::vector<Op> ops,
                      const std::function<void(int64_t)>& after) const;

  const Subject& subject_;
  int layer_;
  bool is_mixer_;
  std::string norm_;
  std::vector<std::string> inputs_;
  std::vector<std::string> outputs_;
  Weights weights_;
  Block block_;
};

}  // namespace packdot::calibration
