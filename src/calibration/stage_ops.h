#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "calibration/chunk_pass.h"
#include "models/layer.h"

namespace packdot::calibration {

/// Weights by their names.
using Weights = std::map<std::string, PackedMatrix>;

/// The part of a model that the device holds at one time.
struct Part {
  enum class Kind : uint8_t {
    LayerInputs,
    Mixer,
    FeedForward,
    Ending,  ///< the mean of several streams, which the head takes
  };

  Kind kind;
  int layer = -1;
};

/// Matrices that one op multiplies by.
struct Product {
  /// Those that share its input, and those that give a block's result. Only experts have both, and
  /// a shared expert's come last.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  int heads = 1;  ///< each has a run of the input's columns and of the matrix's rows

  bool of_experts() const { return !inputs.empty() && !outputs.empty(); }
};

/// A Part on the device, as the ops that the Network would give it for one chunk.
class StageOps {
 public:
  /// Where a Product is among the ops.
  struct Place {
    size_t first;
    size_t end;
    Tensor x;
    Norm norm;  ///< which the op applies to x
    Tensor y;
  };

  /// `weights` stand in for the subject's.
  StageOps(const Subject& subject, Part part, const Weights& weights);

  /// What the block multiplies that matrix by.
  float gain_of(const std::string& output) const;

  std::vector<Op> ops;
  std::vector<Product> products;
  std::vector<Place> places;  ///< of each

  ChunkPass pass;
  Tensor residual;
  Tensor layer_inputs;  ///< present if the ops read them
  Tensor result;        ///< what they make; absent if they change the residual in its place

 private:
  void add_ops(WeightLoader& loader, Part part, int64_t tokens);
  void find_products(const WeightLoader& loader);

  ProgramBuilder builder_;
  Buffer ids_;
  std::variant<std::monostate, LayerInputs, MixerHalf, FeedForwardHalf, Connection> block_;
};

}  // namespace packdot::calibration
