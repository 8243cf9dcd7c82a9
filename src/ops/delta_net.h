// What holds for a DeltaNet on every back end.
#pragma once

#include <algorithm>
#include <cstdint>

#include "packdot/ops.h"

namespace packdot {

class Operands;

inline constexpr int kMaxDeltaHeadSize = 128;
/// The tokens before its own that the convolution sees.
inline constexpr int kDeltaHistory = DeltaNet::kTaps - 1;
/// Under the root of the norms of q and k.
inline constexpr float kDeltaEps = 1e-6F;

/// Near 1, f32 cannot hold a decay exp(g) closely enough to apply it 100,000 times. So above this
/// g, kernels add (exp(g) - 1) · S to S instead.
inline constexpr float kSlowDecay = -0.25F;

void check_operands(Operands& operands, const DeltaNet& op);
void check_operands(Operands& operands, const CausalConvolution& op);

struct DeltaShape {
  /// The three parts of qkv.
  enum Part : uint8_t { kQuery, kKey, kValue, kParts };

  explicit DeltaShape(const DeltaNet& op)
      : size(static_cast<int>(op.norm.weight.cols)),
        heads(static_cast<int>(op.z.cols / size)),
        key_heads(static_cast<int>((op.qkv.cols / size - heads) / 2)),
        tiled(op.head_order == HeadOrder::Tiled) {}

  constexpr int sharing() const { return heads / key_heads; }
  constexpr int key_head(int head) const { return tiled ? head % key_heads : head / sharing(); }
  /// The i-th of the heads that share a key head.
  constexpr int head_of(int key_head, int i) const {
    return tiled ? i * key_heads + key_head : key_head * sharing() + i;
  }
  /// Where a head's part starts in qkv.
  constexpr int channel(int head, int part) const {
    return (part * key_heads + (part == kValue ? head : key_head(head))) * size;
  }

  // A head's state is rows of `size` floats: S, and then its last inputs. Heads that share q and k
  // each keep those, so that no head waits for another before it replaces its state.

  constexpr int head_floats() const { return static_cast<int>(delta_state_floats(1, size)); }
  /// `token` counts from the oldest.
  constexpr int history_at(int part, int token) const {
    return (size + part * kDeltaHistory + token) * size;
  }

  int size;
  int heads;
  int key_heads;
  bool tiled;
};

/// One sequence of a DeltaNet or a CausalConvolution, whatever its indices hold. They must lie in
/// host memory.
struct DeltaSequence {
  DeltaSequence(const auto& op, int64_t s)
      : first(start_of(op, s)),
        tokens(std::max<int64_t>(start_of(op, s + 1) - first, 0)),
        source(state_of(op, op.sources, s)),
        target(state_of(op, op.targets, s)),
        snapshot(state_of(op, op.snapshots, s)),
        snapshot_tokens(snapshot == nullptr ? 0 : op.snapshot_tokens.template row<int32_t>(0)[s]) {}

  static int64_t start_of(const auto& op, int64_t s) {
    return s == 0 ? 0
                  : std::clamp<int64_t>(op.query_starts.template row<int32_t>(0)[s], 0, op.y.rows);
  }

  static float* state_of(const auto& op, const Tensor& slots, int64_t s) {
    const int32_t slot = slots ? slots.row<int32_t>(0)[s] : -1;
    return slot >= 0 && slot < op.states.rows ? op.states.template row<float>(slot) : nullptr;
  }

  /// Where the state after the first `done` of its rows goes, or null.
  static float* intermediate(const DeltaNet& op, int64_t s, int64_t done) {
    if (done > op.intermediates.rows) return nullptr;
    return state_of(op, op.intermediates.slice_rows(done - 1, 1), s);
  }

  int64_t first;
  int64_t tokens;
  const float* source;  ///< these three may be null
  float* target;
  float* snapshot;
  int64_t snapshot_tokens;
};

}  // namespace packdot
