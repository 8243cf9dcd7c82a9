// Rounds a model from its first layer to its last. Two streams go through it: that of the stored
// weights, and that of those rounded so far. Each matrix gets the inputs of the second and aims at
// the outputs of the first, so it also makes up for the errors before it. A block's last matrix
// thereby undoes the residual's own drift only if it adds straight to the residual: through a norm
// or the gates of streams no product could, so there it aims at the block's exact result.
#pragma once

#include <set>

#include "calibration/stage.h"

namespace packdot::calibration {

class LayerRounder {
 public:
  /// `plain` is the model with the wanted types, and gives what the text cannot improve.
  LayerRounder(const Subject& subject, const Checkpoint& plain);

  /// Whether `take` has this tensor of `plain`.
  bool improves(const std::string& name) const;
  /// Runs as far as that matrix, and hands it over. It keeps those that it passes until they are
  /// asked for.
  PackedMatrix take(const std::string& name);

 private:
  /// Tokens, and how much each counts.
  struct Sample {
    std::vector<int64_t> tokens;
    Eigen::VectorXf shares;
  };

  /// What a product sees in the exact stream, as in Stage::Tap.
  struct Aim {
    Floats input;
    Floats result;
  };

  Format format_of(const std::string& name) const;
  /// Rounds matrices whose input is `x`, and should be `x + shift`.
  std::vector<PackedMatrix> round_inputs(
      const std::vector<std::pair<PackedMatrix, Format>>& matrices, const Floats& x,
      const Floats& shift) const;
  /// Rounds one whose results, times `gain`, should grow by `shortfall`.
  PackedMatrix round_output(const PackedMatrix& weights, Format format, const Floats& x,
                            const Floats& shortfall, float gain = 1) const;

  void round_stage(Stage& stage);
  /// `weights` say how much each token counts.
  void round_inner(Stage& stage, size_t product, Aim aim, const Eigen::VectorXf& weights);
  /// Returns its input.
  Floats round_last(Stage& stage, size_t product, Aim aim, const Eigen::VectorXf& weights);
  void round_experts(Stage& stage, size_t product, Aim aim, const Eigen::VectorXf& weights);
  void round_head();
  void round_plainly(Stage& stage, const std::string& name) const;
  void keep(Stage& stage, const Weights& rounded);

  const Subject& subject_;
  const Checkpoint& plain_;
  std::vector<Part> parts_;
  std::set<std::string> improved_;
  Stream exact_;
  Stream rounded_;
  size_t next_part_ = 0;
  Weights ready_;
};

}  // namespace packdot::calibration
