#pragma once

#include <fmt/core.h>

#include <string>

#include "backends/cuda/gpu.h"
#include "backends/cuda/kernels/kernel.h"
#include "core/check.h"
#include "core/math.h"
#include "core/memory.h"
#include "packdot/ops.h"

namespace packdot::cuda {

/// Takes the kernel launches of one op. A dry run launches nothing, and yields the op's workspace
/// size and description from the same code that runs it.
class Encoder {
 public:
  explicit Encoder(const Gpu& gpu) : gpu_(gpu), dry_(true) {}
  Encoder(const Gpu& gpu, cudaStream_t stream, std::byte* workspace)
      : gpu_(gpu), stream_(stream), workspace_(workspace) {}

  const Gpu& gpu() const { return gpu_; }
  bool dry() const { return dry_; }
  size_t workspace_bytes() const { return used_; }
  const std::string& description() const { return description_; }

  template <class T>
  T* take_workspace(int64_t count) {
    const size_t first = used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return dry_ ? nullptr : reinterpret_cast<T*>(workspace_ + first);
  }

  template <class Args>
  void launch(const Kernel<Args>& kernel, const Grid& grid, const Args& args) {
    if (!dry_) return gpu_.launch(kernel.function, grid, &args, stream_);
    if (!description_.empty()) description_ += " + ";
    description_ += kernel.name;
  }

  /// Adds to the description of the last launch.
  template <class... Args>
  void detail(fmt::format_string<Args...> format, Args&&... args) {
    if (dry_) description_ += fmt::format("({})", fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  const Gpu& gpu_;
  bool dry_ = false;
  cudaStream_t stream_ = nullptr;
  std::byte* workspace_ = nullptr;
  size_t used_ = 0;
  std::string description_;
};

void encode(Encoder& encoder, const Linear& op);
void encode(Encoder& encoder, const Embed& op);
void encode(Encoder& encoder, const RmsNorm& op);
void encode(Encoder& encoder, const SwiGlu& op);
void encode(Encoder& encoder, const GatherRows& op);
void encode(Encoder& encoder, const Argmax& op);
void encode(Encoder& encoder, const TopBlocks& op);
void encode(Encoder& encoder, const QkNormRope& op);
void encode(Encoder& encoder, const KvAppend& op);
void encode(Encoder& encoder, const Attention& op);
void encode(Encoder& encoder, const KvCompress& op);
void encode(Encoder& encoder, const PageRelevance& op);
void encode(Encoder& encoder, const ScorePages& op);
void encode(Encoder& encoder, const MixPages& op);
void encode(Encoder& encoder, const IndexQuantize& op);
void encode(Encoder& encoder, const IndexAppend& op);
void encode(Encoder& encoder, const ReorderScales& op);
void encode(Encoder& encoder, const BlockScores& op);

/// For what only the image models use.
[[noreturn]] inline void refuse(std::string_view what) { fail("cuda has no kernel for {}", what); }

inline void encode(Encoder&, const WeightedSum&) { refuse("weighted_sum"); }
inline void encode(Encoder&, const GroupNormFactors&) { refuse("group_norm_factors"); }
inline void encode(Encoder&, const Convolution&) { refuse("convolution"); }
inline void encode(Encoder&, const WideAttention&) { refuse("wide_attention"); }

}  // namespace packdot::cuda
