// Packed weights times int8 activations. One multiply loop serves every scheme and batch size.
#include <algorithm>

#include "backends/cpu/linear.h"
#include "backends/cpu/span.h"
#include "core/math.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN

namespace {

/// Unpacked weights that stay in the first-level cache while all tokens pass.
constexpr size_t kCachedBytes = 22 << 10;
/// Nothing is multiplied while a tile is unpacked. With a fused dot, fewer tokens than this do
/// better to decode it again for each batch. Only unpacked weights suit a matrix dot.
template <SchemeId kId>
[[maybe_unused]] constexpr int64_t kWorthUnpacking = scheme_of(kId).has_grid() || kMatrixDot ? 12
                                                                                             : 48;

/// The sums of one tile for kTokens tokens, in registers as far as they fit. With kPaired, a
/// token and the next share their vectors, as a matrix dot needs: the first has the low rows of
/// both, and the second the high rows.
template <SchemeId kId, int kTokens, bool kPaired = false>
class Sums {
  using Traits = Integer<kId>;
  using Dots = typename Traits::Dots;
  using Input = QuantizedSpan<Traits::kInput>;

 public:
  HWY_INLINE Sums(const TileJob& job, int64_t token)
      : input_(job.input + token * job.input_stride),
        input_stride_(job.input_stride),
        memory_(job.sums + token * job.sums_stride),
        memory_stride_(job.sums_stride) {
    PACKDOT_UNROLL
    for (int i = 0; i < kCount; ++i) sums_[i] = load(place(i));
    trade_halves();
  }

  template <class Span>
  HWY_INLINE void add(const Span& weights, int64_t span) {
    Ints totals[kCount];
    PACKDOT_UNROLL
    for (Ints& total : totals) total = hn::Zero(kI32);
    _Pragma("GCC unroll 1") for (int step = 0; step < Traits::kSpan / Traits::kStep; ++step) {
      weights.prefetch(step);
      PACKDOT_UNROLL
      for (int run = 0; run < Traits::kStep / Traits::kRun; ++run)
        add_run(weights, span, step, run, totals);
    }
    PACKDOT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (Traits::kExact) {
        sums_[i] = hn::BitCast(kF32, hn::BitCast(kI32, sums_[i]) + totals[i]);
      } else {
        const Floats scale = own_rows(i, weights.scale(i % kPanels)) *
                             own_tokens(low_input(i, span).scale, high_input(i, span).scale);
        sums_[i] = hn::MulAdd(hn::ConvertTo(kF32, totals[i]), scale, sums_[i]);
      }
    }
    if constexpr (Traits::kIntegerOffsets) {
      subtract_integer_offsets(weights, span);
    } else if constexpr (Traits::kOffsets) {
      subtract_offsets(weights, span);
    }
  }

  /// A token's part of the cached spans is too short for the hardware to fetch it ahead.
  HWY_INLINE void prefetch_next_tokens(int64_t span) const {
    if constexpr (sizeof(typename Dots::Activation) > 1) {
      PACKDOT_UNROLL
      for (int i = 0; i < kCount; i += kPanels) {
        prefetch_ahead(reinterpret_cast<const std::byte*>(&input(i, span)), sizeof(Input::codes),
                       kTokens * input_stride_);
      }
    }
  }

  /// W8A8's sums stay integers until the `last` span has been added.
  HWY_INLINE void save(bool last) {
    trade_halves();
    PACKDOT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (Traits::kExact && last) {
        sums_[i] = hn::ConvertTo(kF32, hn::BitCast(kI32, sums_[i])) * splat(input(i, 0).scale);
      }
      store(sums_[i], place(i));
    }
  }

 private:
  /// Sum i belongs to token i / kPanels and panel i % kPanels.
  static constexpr int kCount = kTokens * kPanels;

  /// With few tokens, the quads of a long run take turns among several sums, so that no fused dot
  /// waits for the one before. Raised levels must stay below 128.
  static constexpr int chains(int raise) {
    if (!kFusedDot || kTokens > 2 || Traits::kRun < kChunk) return 1;
    return raise == 1 ? 4 : 2;
  }

  HWY_INLINE float* place(int i) const {
    return memory_ + i / kPanels * memory_stride_ + i % kPanels * kLanes;
  }
  HWY_INLINE const Input& input(int i, int64_t span) const {
    return reinterpret_cast<const Input*>(input_ + i / kPanels * input_stride_)[span];
  }

  /// Turns the sums of tokens into those of pairs, or back.
  HWY_INLINE void trade_halves() {
    if constexpr (kPaired) {
      PACKDOT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if ((i & kPanels) != 0) continue;
        const Floats low = low_halves(sums_[i], sums_[i | kPanels]);
        sums_[i | kPanels] = high_halves(sums_[i], sums_[i | kPanels]);
        sums_[i] = low;
      }
    }
  }

  /// A panel's value for each row, in the lanes of sum i.
  template <class V>
  static HWY_INLINE V own_rows(int i, V values) {
    if constexpr (kPaired) {
      return (i & kPanels) == 0 ? low_halves(values, values) : high_halves(values, values);
    }
    return values;
  }

  /// The records of the tokens in the low and the high half of sum i.
  HWY_INLINE const Input& low_input(int i, int64_t span) const {
    return input(kPaired ? i & ~kPanels : i, span);
  }
  HWY_INLINE const Input& high_input(int i, int64_t span) const {
    return input(kPaired ? i | kPanels : i, span);
  }

  /// A value of each of those tokens, in its lanes.
  template <class T>
  static HWY_INLINE auto own_tokens(T low, T high) {
    const hn::ScalableTag<T> lanes;
    if constexpr (kPaired) return low_halves(hn::Set(lanes, low), hn::Set(lanes, high));
    return hn::Set(lanes, low);
  }

  template <class Span>
  HWY_INLINE void add_run(const Span& weights, int64_t span, int step, int run,
                          Ints* totals) const {
    constexpr int kQuads = Traits::kRun / kQuad;
    const int part = step * (Traits::kStep / Traits::kRun) + run;
    const int64_t first = int64_t{part} * Traits::kRun;
    constexpr int kChains = chains(Span::kRaise);
    // With neither a bias nor a factor, a run can go on where the last one stopped.
    constexpr bool kContinues = kFusedDot && Traits::kOffsets && !Span::kFactors;
    Ints dots[kChains][kCount];
    PACKDOT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      PACKDOT_UNROLL
      for (auto& chain : dots) chain[i] = hn::Zero(kI32);
      if constexpr (kContinues) dots[0][i] = totals[i];
      if constexpr (!Traits::kOffsets)
        dots[0][i] = own_tokens(low_input(i, span).terms[part], high_input(i, span).terms[part]);
    }
    PACKDOT_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const int chain = quad % kChains;
      typename Dots::Codes codes[kPanels];
      PACKDOT_UNROLL
      for (int panel = 0; panel < kPanels; ++panel)
        codes[panel] = weights.codes(panel, step, run * kQuads + quad, chain * Span::kRaise);
      PACKDOT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        auto& dot = dots[chain][i];
        if constexpr (!kPaired) {
          dot = Dots::add(dot, codes[i % kPanels], input(i, span).codes + first, quad);
        } else if (quad % 2 == i / kPanels % 2) {
          const int64_t column = first + quad / 2 * 2 * kQuad;
          dot = add_matrix(dot, codes[i % kPanels], low_input(i, span).codes + column,
                           high_input(i, span).codes + column);
        }
      }
    }
    PACKDOT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      auto dot = dots[0][i];
      if constexpr (kChains > 1) {
        PACKDOT_UNROLL
        for (int chain = 1; chain < kChains; ++chain)
          dot = dot + hn::ShiftRightSame(dots[chain][i], chain * Span::kRaise);
      }
      if constexpr (kContinues) {
        totals[i] = dot;
      } else if constexpr (Span::kFactors) {
        const int group =
            step * (Traits::kStep / Traits::kGroup) + run * Traits::kRun / Traits::kGroup;
        totals[i] = totals[i] + Dots::finish(dot, own_rows(i, weights.factor(i % kPanels, group)));
      } else {
        totals[i] = totals[i] + Dots::finish(dot);
      }
    }
  }

  template <class Span>
  HWY_INLINE void subtract_offsets(const Span& weights, int64_t span) {
    _Pragma("GCC unroll 2") for (int group = 0; group < Traits::kGroups; ++group) {
      PACKDOT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Floats sum =
            own_tokens(low_input(i, span).terms[group], high_input(i, span).terms[group]);
        sums_[i] = hn::NegMulAdd(own_rows(i, weights.offset(i % kPanels, group)), sum, sums_[i]);
      }
    }
  }

  template <class Span>
  HWY_INLINE void subtract_integer_offsets(const Span& weights, int64_t span) {
    PACKDOT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      Ints total = hn::Zero(kI32);
      PACKDOT_UNROLL
      for (int pair = 0; pair < Traits::kGroups / 2; ++pair) {
        total = add_pair(total, weights.offset_pair(i % kPanels, pair),
                         &input(i, span).terms[2 * pair]);
      }
      const Floats scale = weights.offset_scale(i % kPanels) * splat(input(i, span).scale);
      sums_[i] = hn::NegMulAdd(hn::ConvertTo(kF32, total), scale, sums_[i]);
    }
  }

  const std::byte* input_;
  int64_t input_stride_;
  float* memory_;
  int64_t memory_stride_;
  Floats sums_[kCount];
};

/// Decodes the weights in registers, while they stream in.
template <SchemeId kId, int kTokens>
void multiply_packed(const TileJob& job, int64_t token) {
  const int64_t spans = ceil_div(job.weights.cols(), Integer<kId>::kSpan);
  Sums<kId, kTokens> sums(job, token);
  for (int64_t span = 0; span < spans; ++span) {
    sums.add(PackedSpan<kId>(job.weights, job.tile, span), span);
  }
  sums.save(true);
}

/// Running dot products take half of 16 registers. Of 32 they take 12, and their totals 12 more.
template <SchemeId kId>
constexpr int kBatch = kFusedDot ? 6 : kRegisters / 2 / kPanels;
/// For the tokens that fill no whole batch.
template <SchemeId kId>
constexpr int kSmallBatch = kFusedDot ? 2 : kBatch<kId>;

/// Decodes the weights once for the job's first `tokens` tokens, which make whole batches.
template <SchemeId kId>
void multiply_unpacked(const TileJob& job, int64_t tokens) {
  constexpr int64_t kCachedSpans = kCachedBytes / sizeof(UnpackedSpan<kId>);
  const int64_t spans = ceil_div(job.weights.cols(), Integer<kId>::kSpan);
  UnpackedSpan<kId> unpacked[kCachedSpans];
  for (int64_t first = 0; first < spans; first += kCachedSpans) {
    const int64_t count = std::min(kCachedSpans, spans - first);
    for (int64_t i = 0; i < count; ++i) {
      unpacked[i].unpack(PackedSpan<kId>(job.weights, job.tile, first + i));
    }
    for (int64_t token = 0; token < tokens; token += kBatch<kId>) {
      Sums<kId, kBatch<kId>, kMatrixDot> sums(job, token);
      for (int64_t i = 0; i < count; ++i) {
        sums.prefetch_next_tokens(first + i);
        sums.add(unpacked[i], first + i);
      }
      sums.save(first + count == spans);
    }
  }
}

template <SchemeId kId>
void multiply_one(const TileJob& job) {
  multiply_packed<kId, 1>(job, 0);
}

template <SchemeId kId>
void multiply_batches(const TileJob& job) {
  if constexpr (!kFusedDot) {
    multiply_unpacked<kId>(job, job.tokens);
  } else {
    const int64_t whole = job.tokens - job.tokens % kBatch<kId>;
    int64_t token = 0;
    if constexpr (scheme_of(kId).bits < 8 || kMatrixDot) {
      if (whole >= kWorthUnpacking<kId>) {
        multiply_unpacked<kId>(job, whole);
        token = whole;
      }
    }
    for (; token < whole; token += kBatch<kId>) multiply_packed<kId, kBatch<kId>>(job, token);
    for (; token < job.tokens; token += kSmallBatch<kId>) {
      multiply_packed<kId, kSmallBatch<kId>>(job, token);
    }
  }
}

template <SchemeId kId>
constexpr LinearKernel kernel_of() {
  if constexpr (!scheme_of(kId).has_integer_levels()) {
    return {};
  } else {
    return {.input = &kQuantizedInput<Integer<kId>::kInput>,
            .multiply_one = multiply_one<kId>,
            .multiply_batches = multiply_batches<kId>,
            .batch = kSmallBatch<kId>,
            .worth_padding = kFusedDot ? 1 : kBatch<kId> / 2 + 1,
            .largest_batch = kBatch<kId>};
  }
}

template <SchemeId kId>
struct KernelOf {
  static constexpr LinearKernel kValue = kernel_of<kId>();
};

/// Records have the same fields whether their scales differ or not, so only the conversion changes.
constexpr Quantization kRowScaled = [] {
  Quantization how = Integer<SchemeId::Int4ZeroF16>::kInput;
  how.per_row = true;
  return how;
}();

template <SchemeId kId>
constexpr LinearKernel row_scaled_kernel_of() {
  if (!scheme_of(kId).offers_activations()) return {};
  LinearKernel kernel = kernel_of<kId>();
  kernel.input = &kQuantizedInput<kRowScaled>;
  return kernel;
}

template <SchemeId kId>
struct RowScaledKernelOf {
  static constexpr LinearKernel kValue = row_scaled_kernel_of<kId>();
};

static_assert(Integer<SchemeId::Int4ZeroF16>::kSpan == kActivationGroup,
              "the usual kernel also serves Activations::Int8Groups");

}  // namespace

const LinearKernel& row_scaled_kernel(SchemeId scheme) {
  return kSchemeTable<RowScaledKernelOf>[static_cast<size_t>(scheme)];
}

const LinearKernel& integer_kernel(SchemeId scheme) {
  return kSchemeTable<KernelOf>[static_cast<size_t>(scheme)];
}

PACKDOT_SIMD_END
