#pragma once

#include "families/tensor_table.h"
#include "models/weight_loader.h"

namespace packdot {

/// How one half of a layer, or the head, reads the residual and adds its result to it: plainly,
/// through a norm, or by the gates of several streams.
class Connection {
 public:
  struct Input {
    Tensor x;      ///< what the block takes
    Tensor gates;  ///< of the streams, for `write`; otherwise absent
  };

  Connection() = default;
  Connection(WeightLoader& loader, int layer, StreamReader reader);

  Input read(ProgramBuilder& builder, const Tensor& residual) const;
  /// Where the block should put its result.
  Destination destination(ProgramBuilder& builder, const Tensor& residual) const;
  /// Completes the residual. An MLP that has experts beside it gives their result as `beside`.
  void write(ProgramBuilder& builder, const Tensor& residual, const Destination& result,
             const Tensor& gates, const Tensor& beside = {}) const;

 private:
  void load_streams(WeightLoader& loader, int layer, const StreamRoles& roles);

  int streams_ = 1;
  float eps_ = 0;
  Buffer stream_norm_;
  Projection down_;  ///< then the gates
  Projection up_;
  Buffer post_norm_;
  Buffer mlp_norm_;
  Buffer experts_norm_;
  float scale_ = 1;
};

}  // namespace packdot
