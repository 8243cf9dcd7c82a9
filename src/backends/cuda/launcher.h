#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>

#include "backends/cuda/gpu.h"
#include "backends/cuda/kernels/kernel.h"
#include "core/math.h"
#include "core/memory.h"
#include "packdot/ops.h"

namespace packdot::cuda {

/// Takes the kernel launches of one op. A dry run launches nothing, and yields the op's workspace
/// size and description from the same code that runs it.
class Launcher {
 public:
  /// A caller outside a graph measures before every launch, so that run spares the description.
  enum class DryRun : uint8_t { Measures, Describes };

  Launcher(const Gpu& gpu, DryRun purpose)
      : gpu_(gpu), dry_(true), describes_(purpose == DryRun::Describes) {}
  Launcher(const Gpu& gpu, cudaStream_t stream, std::byte* workspace, const Op* previous,
           std::span<const Op> following)
      : gpu_(gpu),
        stream_(stream),
        workspace_(workspace),
        previous_(previous),
        following_(following) {}

  const Gpu& gpu() const { return gpu_; }
  bool dry() const { return dry_; }
  /// If so, a step that takes no workspace need not choose its kernel.
  bool only_measures() const { return dry_ && !describes_; }
  /// The op that last had the workspace, if that is known.
  const Op* previous() const { return previous_; }
  /// The ops that come after this one, as far as they are known.
  std::span<const Op> following() const { return following_; }
  size_t workspace_bytes() const { return used_; }
  const std::string& description() const { return description_; }

  template <class T>
  T* take_workspace(int64_t count) {
    const size_t first = used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return dry_ ? nullptr : reinterpret_cast<T*>(workspace_ + first);
  }

  /// Calls `body(first, count)` for bands of at most `most` rows, which all get the same workspace.
  /// A dry run describes the first, and also measures the last, which may take other kernels.
  template <class Body>
  void for_each_band(int64_t rows, int64_t most, Body body) {
    const size_t before = used_;
    size_t peak = before;
    for (int64_t first = 0; first < rows; first += most) {
      if (dry_ && first > 0 && first + most < rows) continue;
      const size_t described = description_.size();
      used_ = before;
      body(first, std::min(most, rows - first));
      peak = std::max(peak, used_);
      if (first > 0) description_.resize(described);
    }
    used_ = peak;
  }

  template <class Args>
  void launch(const Kernel<Args>& kernel, Grid grid, const Args& args) {
    grid.overlaps = std::exchange(overlaps_, true);
    if (!dry_) return gpu_.launch(kernel.function, grid, &args, stream_);
    if (!describes_) return;
    if (!description_.empty()) description_ += " + ";
    description_ += kernel.name;
  }

  /// Keeps the next kernel from starting before all earlier ones have ended.
  void finish_kernels() { overlaps_ = false; }

  /// Adds to the description of the last launch.
  template <class... Args>
  void detail(fmt::format_string<Args...> format, Args&&... args) {
    if (describes_)
      description_ += fmt::format("({})", fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  const Gpu& gpu_;
  bool dry_ = false;
  bool describes_ = false;
  cudaStream_t stream_ = nullptr;
  std::byte* workspace_ = nullptr;
  const Op* previous_ = nullptr;
  std::span<const Op> following_;
  bool overlaps_ = true;
  size_t used_ = 0;
  std::string description_;
};

void encode(Launcher& launcher, const Linear& op);
void encode(Launcher& launcher, const TransposedLinear& op);
void encode(Launcher& launcher, const AddLora& op);
void encode(Launcher& launcher, const Embed& op);
void encode(Launcher& launcher, const RmsNorm& op);
void encode(Launcher& launcher, const SwiGlu& op);
void encode(Launcher& launcher, const GatherRows& op);
void encode(Launcher& launcher, const GatherCols& op);
void encode(Launcher& launcher, const Argmax& op);
void encode(Launcher& launcher, const Sample& op);
void encode(Launcher& launcher, const TopBlocks& op);
void encode(Launcher& launcher, const QkNormRope& op);
void encode(Launcher& launcher, const KvAppend& op);
void encode(Launcher& launcher, const Attention& op);
void encode(Launcher& launcher, const KvCompress& op);
void encode(Launcher& launcher, const PageRelevance& op);
void encode(Launcher& launcher, const ScorePages& op);
void encode(Launcher& launcher, const MixPages& op);
void encode(Launcher& launcher, const IndexQuantize& op);
void encode(Launcher& launcher, const IndexAppend& op);
void encode(Launcher& launcher, const ReorderScales& op);
void encode(Launcher& launcher, const BlockScores& op);
void encode(Launcher& launcher, const WeightedSum& op);
void encode(Launcher& launcher, const GroupNormFactors& op);
void encode(Launcher& launcher, const Convolution& op);
void encode(Launcher& launcher, const WideAttention& op);
void encode(Launcher& launcher, const Route& op);
void encode(Launcher& launcher, const Experts& op);
void encode(Launcher& launcher, const SigmoidGate& op);
void encode(Launcher& launcher, const DeltaNet& op);
void encode(Launcher& launcher, const HeadLinear& op);
void encode(Launcher& launcher, const NormAdd& op);
void encode(Launcher& launcher, const SoftCap& op);
void encode(Launcher& launcher, const IndexScores& op);
void encode(Launcher& launcher, const BlockMask& op);
void encode(Launcher& launcher, const CausalConvolution& op);
void encode(Launcher& launcher, const MixStreams& op);
void encode(Launcher& launcher, const AddToStreams& op);
void encode(Launcher& launcher, const MatchStreams& op);

}  // namespace packdot::cuda
