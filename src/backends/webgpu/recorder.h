// Turns ops into dispatches.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "backends/webgpu/kernel.h"
#include "packdot/ops.h"

namespace packdot::webgpu {

/// Memory for what one dispatch hands to the next. The queue runs one op after another, so all the
/// ops and programs of a back end share it. A caller's workspace would not do: what a dispatch
/// writes has to be in another buffer than what it reads quickly.
class Scratch {
 public:
  enum Slot : uint8_t { kFirst, kSecond, kGathered, kRuns, kHidden, kOutputs, kSlots };

  /// Programs keep an older, smaller buffer for as long as they need it.
  Tensor take(Gpu& gpu, Slot slot, DType type, int64_t rows, int64_t cols);

 private:
  std::array<std::shared_ptr<Memory>, kSlots> slots_;
};

struct Dispatch {
  Kernel kernel;
  std::vector<Binding> bindings;
  uint32_t width;  ///< of the grid
  uint32_t height;
  double flops;
};

/// Some of an op's rows. An absent tensor stays absent.
struct Run {
  int64_t first;
  int64_t count;

  Tensor rows(const Tensor& all) const { return all ? all.slice_rows(first, count) : all; }
  Tensor cols(const Tensor& all) const { return all ? all.slice_cols(first, count) : all; }
};

class Recorder {
 public:
  /// About as many workgroups as a large GPU needs to be busy. WebGPU does not tell its size.
  static constexpr int64_t kFullGrid = 256;

  Recorder(Gpu& gpu, Scratch& scratch) : gpu_(gpu), scratch_(scratch) {}

  const Limits& limits() const { return gpu_.limits(); }

  Tensor scratch(Scratch::Slot slot, DType type, int64_t rows, int64_t cols) {
    return scratch_.take(gpu_, slot, type, rows, cols);
  }

  /// How many rows of each of these fit a binding, along with `scratch_bytes` for each row.
  int64_t rows_that_fit(std::initializer_list<Tensor> tensors, int64_t scratch_bytes = 0) const;
  /// Cuts `rows` into the fewest runs that fit.
  std::vector<Run> runs(int64_t rows, std::initializer_list<Tensor> tensors,
                        int64_t scratch_bytes = 0) const;

  /// Into how many parts `dispatch` cuts this much work.
  int64_t submissions(double flops) const;

  /// `flops` is an upper estimate, which kernels that read each value only a few times need not
  /// give.
  void dispatch(Kernel kernel, int64_t groups, double flops = 0);
  /// With a thread for each of `count` items.
  void dispatch_threads(Kernel kernel, int64_t count);
  /// Between runs of bytes, with any alignment.
  void copy(const Tensor& to, const Tensor& from, int64_t bytes);

  std::vector<Dispatch> finish() && { return std::move(dispatches_); }

 private:
  std::vector<Binding> few_bindings(Kernel& kernel);

  Gpu& gpu_;
  Scratch& scratch_;
  std::vector<Dispatch> dispatches_;
};

void encode(Recorder& recorder, const Linear& op);
void encode(Recorder& recorder, const AddLora& op);
void encode(Recorder& recorder, const RmsNorm& op);
void encode(Recorder& recorder, const SwiGlu& op);
void encode(Recorder& recorder, const Embed& op);
void encode(Recorder& recorder, const GatherRows& op);
void encode(Recorder& recorder, const GatherCols& op);
void encode(Recorder& recorder, const Argmax& op);
void encode(Recorder& recorder, const Sample& op);
void encode(Recorder& recorder, const QkNormRope& op);
void encode(Recorder& recorder, const KvAppend& op);
void encode(Recorder& recorder, const DecodeStep& op);
void encode(Recorder& recorder, const Attention& op);
void encode(Recorder& recorder, const KvCompress& op);
void encode(Recorder& recorder, const PageRelevance& op);
void encode(Recorder& recorder, const TopBlocks& op);
void encode(Recorder& recorder, const ScorePages& op);
void encode(Recorder& recorder, const MixPages& op);
void encode(Recorder& recorder, const IndexQuantize& op);
void encode(Recorder& recorder, const IndexAppend& op);
void encode(Recorder& recorder, const ReorderScales& op);
void encode(Recorder& recorder, const BlockScores& op);
void encode(Recorder& recorder, const WeightedSum& op);
void encode(Recorder& recorder, const GroupNormFactors& op);
void encode(Recorder& recorder, const Convolution& op);
void encode(Recorder& recorder, const WideAttention& op);
void encode(Recorder& recorder, const Route& op);
void encode(Recorder& recorder, const Experts& op);
void encode(Recorder& recorder, const SigmoidGate& op);
void encode(Recorder& recorder, const DeltaNet& op);
void encode(Recorder& recorder, const NormAdd& op);
void encode(Recorder& recorder, const SoftCap& op);

/// Gives a kernel what shaders/activation.wgsl needs.
void pass_activation(Kernel& kernel, Activation activation);

/// The smallest power of two that is at least `count`, up to `most`.
int team_for(int64_t count, int most);

}  // namespace packdot::webgpu
