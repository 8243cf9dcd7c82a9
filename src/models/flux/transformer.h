#pragma once

#include <string>
#include <vector>

#include "models/flux/weights.h"
#include "runtime/single_pass_cache.h"

namespace packdot::flux {

/// The joint sequence: the text, the picture, and then its references.
struct JointLayout {
  int text_tokens;
  std::vector<LatentGrid> grids;

  int64_t image_tokens() const;
  bool operator==(const JointLayout&) const = default;
};

/// What one evaluation runs.
struct Pass {
  int double_blocks = 0;
  int single_blocks = 0;
  /// A buffer like the residual stream. With `tail_start` it gets what the single blocks from there
  /// on add to the stream, and otherwise it is added after the last of them.
  void* tail = nullptr;
  int tail_start = 0;

  bool operator==(const Pass&) const = default;
};

inline constexpr std::string_view kFirstPhase = "time_input";

/// The ops between two places at which a run can be timed or stopped.
struct Stage {
  std::string_view phase;
  std::string name;  ///< for StopAfter, or empty
  Tensor result;     ///< with a name: the text rows, then the image rows
  std::vector<Op> ops;
};

/// The activations of the transformer at one size, and the ops over them.
class Transformer {
 public:
  Transformer(const Device& device, const DenoiserConfig& config, const TransformerWeights& weights,
              JointLayout layout);

  const JointLayout& layout() const { return layout_; }
  /// F32 [tokens, latent_channels]: what a pass reads of one of the layout's grids, and what it
  /// writes for the first.
  Tensor latent(size_t index = 0) const;
  const Tensor& prediction() const { return prediction_; }
  /// F32 [text and image tokens, width].
  const Tensor& stream() const { return stream_; }

  /// Must come before every pass.
  void set_inputs(const Tensor& text_projection, float time) const;
  /// Unless they are to be `inspected`, the last single block updates only the picture's rows.
  std::vector<Stage> stages(const Pass& pass, bool inspected = false) const;

 private:
  /// A modulation, and the gate on the result of the layers that follow it.
  struct Steering {
    Modulation modulation;
    Tensor gate;
  };

  static Steering steering(const Tensor& vectors, int64_t width, int index);
  Tensor rows_of(Stream stream, const Tensor& joint) const;
  Tensor picture_rows(const Tensor& joint) const;
  /// The attention's output and, beside it, the MLP's hidden layer, as `reader` likes them.
  Tensor joined(const Layer& reader) const;

  Stage input_stage() const;
  void add_double_block(int index, std::vector<Stage>& stages) const;
  void add_single_block(int index, bool whole, std::vector<Stage>& stages) const;
  /// With the norms and RoPE of queries and keys.
  KvAppend append(const BlockWeights& block, int64_t first, int64_t count) const;
  /// For all tokens, or else the picture's. `y` has just those.
  void attend(const BlockWeights& block, bool whole, const Tensor& y, std::vector<Op>& ops) const;

  Device device_;
  DenoiserConfig config_;
  const TransformerWeights& weights_;
  JointLayout layout_;
  int64_t tokens_;

  Buffer latents_;
  Buffer prediction_;
  Buffer time_;
  Buffer gated_;  ///< a vector and then ones, so that SwiGlu takes its SiLU
  Buffer condition_;
  std::array<Buffer, 2> double_steering_;
  Buffer single_steering_;
  Buffer final_steering_;
  Buffer positions_;
  Buffer frequencies_;
  Buffer stream_;
  Buffer qkv_;
  Buffer joined_;
  Buffer picture_starts_;
  SinglePassCache cache_;
};

}  // namespace packdot::flux
