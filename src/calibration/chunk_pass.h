#pragma once

#include <optional>

#include "calibration/subject.h"
#include "models/forward_pass.h"

namespace packdot::calibration {

/// One sequence from its start, through one layer.
class ChunkPass final : public ForwardPass {
 public:
  explicit ChunkPass(const Subject& subject);

  void attend(ProgramBuilder& builder, AttentionCall call) override;
  void recur(ProgramBuilder& builder, int layer, DeltaNet op) override;
  void convolve(ProgramBuilder& builder, CausalConvolution op) override;

  /// Keys and values as in Stream::caches. The caller fills those that the layer borrows, and keeps
  /// those that it lends. Each is absent if it does not.
  Buffer borrowed;
  Buffer lent;
  int lender = -1;  ///< the layer whose they are

 private:
  void add_without_state(ProgramBuilder& builder, auto op, int64_t state_floats);

  const Subject& subject_;
  const Device& device_;
  Buffer starts_;
  Buffer no_slot_;
  Buffer positions_;
  std::optional<SinglePassCache> cache_;
  std::vector<Buffer> states_;
};

}  // namespace packdot::calibration
