// Runs one part of a model on streams that lie on the host, and shows what its products see.
#pragma once

#include <optional>

#include "calibration/stage_ops.h"

namespace packdot::calibration {

/// In the order in which they run.
std::vector<Part> parts_of(const ModelSpec& spec);

class Stage {
 public:
  /// Where to put the input of a product, after any norm, and its result. Either may be null. If
  /// the product adds straight to the residual, its result is that sum.
  struct Tap {
    size_t product;
    Floats* input = nullptr;
    Floats* result = nullptr;
  };

  /// The experts that tokens chose, and their shares, in a row for each token.
  struct Choices {
    Eigen::Matrix<int32_t, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> experts;
    Floats shares;
  };

  /// It starts with Products::quick of what Subject::read gives.
  Stage(const Subject& subject, Part part);

  Part part() const { return part_; }
  /// In the order in which they run. They have all of its weights but a table.
  const std::vector<Product>& products() const { return products_; }
  const Weights& weights() const { return weights_; }
  void replace(const Weights& some);
  float gain_of(const std::string& output) { return loaded().gain_of(output); }

  /// Takes the place of these two ops of a stage, for each chunk.
  using Attend = std::function<void(const KvAppend&, const Attention&)>;

  /// The taps are in the order of their products. `attend` goes without any.
  void run(Stream& stream, std::span<const Tap> taps = {}, const Attend& attend = {});
  /// These two run only as far as they must.
  void peek(const Stream& stream, const Tap& tap);
  Choices choose(const Stream& stream, size_t product);

  /// Whether all that the stage does to a stream is to add this product to the residual.
  bool only_adds(size_t product);
  /// Then this does the same as `run`, from that product's input.
  void add_product(Stream& stream, size_t product, const Floats& input);

 private:
  const StageOps& loaded();
  /// Runs the ops before `end`; then `after(first token)` takes the results of each chunk.
  void run_tapped(const Stream& stream, size_t end, std::span<const Tap> taps,
                  const std::function<void(int64_t)>& after);
  void for_each_chunk(const Stream& stream, std::vector<Op> ops,
                      const std::function<void(int64_t)>& after);
  void upload_chunk(const Stream& stream, int64_t first);

  const Subject& subject_;
  const Device& device_;
  Part part_;
  Weights weights_;
  std::vector<Product> products_;
  std::optional<StageOps> loaded_;
};

}  // namespace packdot::calibration
