#include <cfloat>

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/norm.h"

namespace packdot::cuda {
namespace {

constexpr int kRun = NormArgs::kRun;
using Run = Floats<kRun>;

PACKDOT_DEVICE float largest_of(const Run& run) {
  float largest = 0.0F;
  for (const float v : run.v) largest = MaxOrNan()(largest, fabsf(v));
  return largest;
}

/// Counts values in steps of `largest` / 127.
class Int8Steps {
 public:
  PACKDOT_DEVICE explicit Int8Steps(float largest)
      : largest_(largest < FLT_MIN ? 127.0F : largest), inverse_(1.0F / largest_) {}

  PACKDOT_DEVICE float step() const { return isfinite(largest_) ? largest_ / 127.0F : NAN; }

  /// One correction makes ties exact, without a division for each value.
  PACKDOT_DEVICE float operator()(float value) const {
    const float scaled = __fmul_rn(value, 127.0F), guess = scaled * inverse_;
    return fmaf(fmaf(-guess, largest_, scaled), inverse_, guess);
  }

  /// kRounder + the nearest step. The factor moves ties away from zero.
  PACKDOT_DEVICE float code(float value) const {
    return fmaf((*this)(value), 1.0F + FLT_EPSILON, kRounder);
  }

 private:
  float largest_;
  float inverse_;
};

PACKDOT_DEVICE void round_to_int8(Run& group) {
  const Int8Steps steps(largest_of(group));
  for (float& v : group.v) v = rintf(steps(v)) * steps.step();
}

/// Stores Int8Steps' codes in the order of Operand::Bytes.
PACKDOT_DEVICE void store_bytes(std::byte* to, const Run& codes) {
  const auto bits = [&](int i) { return __float_as_uint(codes.v[i]); };
  const auto pair = [&](int i) { return __byte_perm(bits(i), bits(i + 8), 0x40); };
  const auto word = [&](int i) { return __byte_perm(pair(2 * i), pair(2 * i + 1), 0x5410); };
  *reinterpret_cast<uint4*>(to) = {word(0), word(1), word(2), word(3)};
}

/// Likewise for Operand::E4m3.
PACKDOT_DEVICE void store_e4m3(std::byte* to, const Run& run) {
  const auto word = [&](int i) {
    return pack_e4m3x4(run.v[2 * i], run.v[2 * i + 8], run.v[2 * i + 1], run.v[2 * i + 9]);
  };
  *reinterpret_cast<uint4*>(to) = {word(0), word(1), word(2), word(3)};
}

/// The fast Hadamard transform of every `size` elements. Takes the whole block.
PACKDOT_DEVICE void rotate(Run& run, int size) {
#pragma unroll
  for (int apart = 1; apart < kRun; apart *= 2) {
    if (apart >= size) break;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      if (j & apart) continue;
      const float low = run.v[j], high = run.v[j + apart];
      run.v[j] = low + high, run.v[j + apart] = low - high;
    }
  }
  for (int lanes = 1; lanes * kRun < min(size, NormArgs::kWarpRun); lanes *= 2) {
    const float sign = threadIdx.x & lanes ? -1.0F : 1.0F;
    for (float& v : run.v) v = fmaf(sign, v, __shfl_xor_sync(kAllLanes, v, lanes));
  }
  if (size > NormArgs::kWarpRun) {
    extern __shared__ float exchanged[];
    const float sign = threadIdx.x & kWarp ? -1.0F : 1.0F;
#pragma unroll
    for (int j = 0; j < kRun; ++j) exchanged[j * blockDim.x + threadIdx.x] = run.v[j];
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kRun; ++j)
      run.v[j] = fmaf(sign, run.v[j], exchanged[j * blockDim.x + (threadIdx.x ^ kWarp)]);
    __syncthreads();
  }
  const float factor = rsqrtf(static_cast<float>(size));
  for (float& v : run.v) v *= factor;
}

/// A *stage* is a function from a run's first column to its elements, which are zero past the end.
/// In a `Short` vector a thread has one run, so each stage is worked out once. A longer vector is
/// read again in each pass.
template <bool Short, bool Transforms>
class NormBlock {
 public:
  PACKDOT_DEVICE explicit NormBlock(const NormArgs& args)
      : args_(args), start_(blockIdx.x % args.vectors_per_row * args.length) {}

  PACKDOT_DEVICE void run() const {
    start_next_kernel();
    if (Transforms && args_.weight) prefetch(args_.weight, weight_row(), 0);
    if (Transforms && args_.signs) prefetch(args_.signs, 0, 0);
    wait_for_previous_kernel();
    const auto weight = stage([&](int64_t i) { return load(args_.weight, weight_row(), 0, i); });
    const auto shift = stage([&](int64_t i) { return load(args_.shift, 0, 0, i); });
    const int64_t step = gridDim.x / args_.vectors_per_row;
    for (int64_t row = blockIdx.x / args_.vectors_per_row; row < args_.rows; row += step) {
      if (row + step < args_.rows) prefetch(args_.x, row + step, start_);
      const auto x = stage([&](int64_t i) { return load(args_.x, row, start_, i); });
      if constexpr (Transforms) {
        store(row, transformed(centred(x), weight, shift));
      } else {
        store(row, x);
      }
      __syncthreads();  // before the reductions reuse their memory
    }
  }

 private:
  PACKDOT_DEVICE int weight_row() const {
    return args_.weight_rows == 1 ? 0 : blockIdx.x % args_.weight_rows;
  }

  static PACKDOT_DEVICE int own() { return kRun * threadIdx.x; }

  template <class Stage>
  static PACKDOT_DEVICE auto stage(Stage at) {
    if constexpr (Short) {
      return [run = at(own())](int64_t) { return run; };
    } else {
      return at;
    }
  }

  /// The threads stay together.
  template <class Body>
  PACKDOT_DEVICE void for_each_run(Body body) const {
    if constexpr (Short) {
      body(own());
    } else {
      for (int64_t first = 0; first < args_.length; first += NormArgs::kShort) body(first + own());
    }
  }

  PACKDOT_DEVICE void prefetch(const Rows& from, int64_t row, int64_t start) const {
    if (own() < args_.length) prefetch_to_l2(from.row(row) + (start + own()) * size_of(from.type));
  }

  PACKDOT_DEVICE Run load(const Rows& from, int64_t row, int64_t start, int64_t i) const {
    return from ? load_floats<kRun>(from, row, start + i, args_.length - i) : Run{};
  }

  PACKDOT_DEVICE void apply(const Rows& signs, int64_t i, Run& run) const {
    if (!signs) return;
    const Run own = load(signs, 0, 0, i);
#pragma unroll
    for (int j = 0; j < kRun; ++j) run.v[j] *= own.v[j];
  }

  template <class Stage, class Term>
  PACKDOT_DEVICE float mean(const Stage& x, Term term) const {
    float sum = 0.0F;
    for_each_run([&](int64_t i) {
      for (const float v : x(i).v) sum += term(v);
    });
    return reduce_block(sum, Sum()) / static_cast<float>(args_.length);
  }

  template <class Stage>
  PACKDOT_DEVICE auto centred(const Stage& x) const {
    float centre = 0.0F;
    if (args_.shift) {
      centre = mean(x, [](float v) { return v; });
      __syncthreads();
    }
    return stage([=, this](int64_t i) {
      Run run = x(i);
      if (!args_.shift) return run;
      const auto count = static_cast<int>(min(args_.length - i, int64_t{kRun}));
#pragma unroll
      for (int j = 0; j < kRun; ++j) run.v[j] -= j < count ? centre : 0.0F;
      return run;
    });
  }

  template <class Stage, class Weight, class Shift>
  PACKDOT_DEVICE auto transformed(const Stage& x, const Weight& weight, const Shift& shift) const {
    const float factor =
        args_.weight ? rsqrtf(mean(x, [](float v) { return v * v; }) + args_.eps) : 1.0F;
    return stage([&, factor](int64_t i) {
      Run run = x(i);
      if (args_.weight) {
        const Run gain = weight(i), term = shift(i);
        const float one = args_.shift ? 1.0F : 0.0F;
#pragma unroll
        for (int j = 0; j < kRun; ++j)
          run.v[j] = fmaf(run.v[j] * factor, gain.v[j] + one, term.v[j]);
      }
      if (args_.rotation > 0) {
        apply(args_.signs, i, run);
        rotate(run, args_.rotation);
        apply(args_.last_signs, i, run);
      }
      if (args_.rounds_groups) round_to_int8(run);
      return run;
    });
  }

  template <class Stage>
  PACKDOT_DEVICE float largest_in_vector(const Stage& y) const {
    float largest = 0.0F;
    for_each_run([&](int64_t i) { largest = MaxOrNan()(largest, largest_of(y(i))); });
    return reduce_block(largest, MaxOrNan());
  }

  template <class Stage>
  PACKDOT_DEVICE void store_groups(int64_t row, const Stage& y) const {
    const float of_row = args_.rounds_row ? largest_in_vector(y) : 0.0F;
    for_each_run([&](int64_t i) {
      Run run = y(i);
      const Int8Steps steps(
          args_.rounds_row ? of_row : reduce_lanes<kByteGroup / kRun>(largest_of(run), MaxOrNan()));
      if (i >= args_.length) return;
      for (float& v : run.v) v = steps.code(v);
      store_bytes(args_.y.row(row) + i, run);
      if (i % kByteGroup != 0) return;
      args_.scales[i / kByteGroup * padded_tokens(args_.rows) + row] = steps.step();
    });
  }

  template <class Stage>
  PACKDOT_DEVICE void store(int64_t row, const Stage& y) const {
    if (args_.operand == Operand::ByteGroups) return store_groups(row, y);
    const auto store_each = [&](auto convert) {
      for_each_run([&](int64_t i) {
        Run run = y(i);
        if (i >= args_.padded_length) return;
        for (float& v : run.v) v = convert(v);
        if (args_.operand == Operand::Bytes) return store_bytes(args_.y.row(row) + i, run);
        if (args_.operand == Operand::E4m3) return store_e4m3(args_.y.row(row) + i, run);
        store_floats(args_.y, row, start_ + i, args_.padded_length - i, run);
      });
    };
    if (!args_.scales) return store_each([](float v) { return v; });

    const float largest = largest_in_vector(y);
    if (args_.operand == Operand::ScaledF16 || args_.operand == Operand::E4m3) {
      // The largest comes to at most 2^15, or 2^8.
      const float divisor =
          f16_range_divisor(largest) * (args_.operand == Operand::E4m3 ? 0x1p7F : 1.0F);
      const float inverse = 1.0F / divisor;
      if (threadIdx.x == 0) args_.scales[row] = isfinite(largest) ? divisor : NAN;
      return store_each([&](float v) { return v * inverse; });
    }
    const Int8Steps steps(largest);
    if (threadIdx.x == 0) args_.scales[row] = steps.step();
    if (args_.operand == Operand::Bytes) return store_each([&](float v) { return steps.code(v); });
    store_each([&](float v) { return steps.code(v) - kRounder; });
  }

  const NormArgs& args_;
  int64_t start_;
};

template <bool Short, bool Transforms>
__global__ void __launch_bounds__(NormArgs::kMostThreads, Transforms ? 1 : 2)
    norm(const __grid_constant__ NormArgs args) {
  NormBlock<Short, Transforms>(args).run();
}

}  // namespace

Kernel<NormArgs> norm_kernel(const NormArgs& args) {
  return make_kernel<NormArgs>(args.only_converts()              ? norm<true, false>
                               : args.length <= NormArgs::kShort ? norm<true, true>
                                                                 : norm<false, true>,
                               "norm");
}

}  // namespace packdot::cuda
