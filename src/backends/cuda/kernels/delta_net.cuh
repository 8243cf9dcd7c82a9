// What the kernels of DeltaNet share. In all of them, a lane takes four channels of a head.
#pragma once

#include "backends/cuda/kernels/delta_net.h"
#include "backends/cuda/kernels/elements.cuh"

namespace packdot::cuda {

PACKDOT_DEVICE int own_channel() { return threadIdx.x % kWarp * 4; }

/// The rows of a sequence, whatever the indices hold.
struct DeltaRows {
  PACKDOT_DEVICE DeltaRows(const DeltaArgs& args, int s)
      : first(start_of(args, s)),
        tokens(max(start_of(args, s + 1) - first, 0)),
        snapshot_tokens(args.snapshots ? args.snapshot_tokens[s] : 0) {
    if (snapshot_tokens < 0 || snapshot_tokens > tokens) snapshot_tokens = 0;
  }

  static PACKDOT_DEVICE int start_of(const DeltaArgs& args, int s) {
    return s == 0 ? 0 : min(max(args.query_starts[s], 0), args.tokens);
  }

  /// The first chunk starts this far before the sequence, so that one ends with the snapshot.
  PACKDOT_DEVICE int lead() const { return -snapshot_tokens & (kChunkTokens - 1); }
  PACKDOT_DEVICE int chunks() const {
    return tokens < kLeastChunkedTokens ? 0 : (lead() + tokens + kChunkTokens - 1) / kChunkTokens;
  }

  int first;
  int tokens;
  int snapshot_tokens;
};

/// One head's part of a slot, or null.
PACKDOT_DEVICE float* head_state(const DeltaArgs& args, int slot, int head) {
  if (slot < 0 || slot >= args.slots) return nullptr;
  return args.states + (int64_t{slot} * args.shape.heads + head) * args.shape.head_floats();
}

PACKDOT_DEVICE Quad load_state_quad(const float* state, int at) {
  return state ? load_aligned<4>(state + at, DType::F32) : Quad{};
}

PACKDOT_DEVICE Quad convolved(const Quad (&taps)[DeltaNet::kTaps], const Quad* inputs) {
  Quad y = {};
#pragma unroll
  for (int i = 0; i < 4 * DeltaNet::kTaps; ++i)
    y.v[i % 4] = fmaf(taps[i / 4].v[i % 4], inputs[i / 4].v[i % 4], y.v[i % 4]);
  for (float& v : y.v) v = silu(v);
  return y;
}

/// Over a whole head.
PACKDOT_DEVICE float dot_of(const Quad& a, const Quad& b) {
  float sum = 0.0F;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum = fmaf(a.v[i], b.v[i], sum);
  return reduce_lanes(sum, Sum());
}

PACKDOT_DEVICE Quad of_unit_length(Quad values) {
  const float factor = rsqrtf(dot_of(values, values) + kDeltaEps);
  for (float& v : values.v) v *= factor;
  return values;
}

/// By default, those of a token that changes nothing.
struct DeltaGates {
  float b = -INFINITY;
  float a = 0.0F;
  float a_bias = 0.0F;
  float rate = 0.0F;

  static PACKDOT_DEVICE DeltaGates load(const DeltaArgs& args, int row, int head) {
    return {load_element(args.b, row, head), load_element(args.a, row, head), args.a_bias[head],
            args.rates[head]};
  }

  PACKDOT_DEVICE float beta() const { return sigmoid(b); }
  PACKDOT_DEVICE float g() const {
    return rate * (fmaxf(a + a_bias, 0.0F) + log1pf(__expf(-fabsf(a + a_bias))));
  }
};

/// `o` lacks its division by √D.
PACKDOT_DEVICE Quad gated_output(const DeltaArgs& args, Quad o, const Quad& norm, const Quad& z) {
  const auto size = static_cast<float>(args.shape.size);
  const float factor = rsqrtf(fmaf(dot_of(o, o), fast_reciprocal(size), args.eps * size));
#pragma unroll
  for (int i = 0; i < 4; ++i)
    o.v[i] *= factor * norm.v[i] * (args.sigmoid_gate ? 1.0F : z.v[i]) * sigmoid(z.v[i]);
  return o;
}

}  // namespace packdot::cuda
