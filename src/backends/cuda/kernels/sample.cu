// Sampling without a sort. Top-k, top-p and the draw each ask at which token a running sum over the
// ranking passes a target. A radix select finds it: a histogram of the drops says in which bin that
// happens, and the next histogram divides that bin. Each is one pass over a row that lies in L2.
//
// The passes are latency that a step cannot hide, so on Hopper a cluster shares a row while there
// are multiprocessors to spare. Each block sums all their histograms, and so decides as they do.
// The code is kept short, with one copy of each pass, since a step leaves none of it in any cache.
#include <cooperative_groups.h>

#include "backends/cuda/kernels/sample.h"
#include "backends/cuda/kernels/scan.cuh"
#include "ops/sample_weights.h"

namespace packdot::cuda {
namespace {

constexpr int kThreads = SampleArgs::kThreads;
constexpr int kBinBits = 11;
constexpr int kBins = 1 << kBinBits;
static_assert(kBins == 2 * kThreads);

/// The first histogram divides the drops from 1/4 to 64, and its outer bins take the rest.
constexpr uint32_t kFirstDrop = 0x3E800000;
constexpr int kFirstShift = 26 - kBinBits;

/// The bin of a histogram in which a running sum passes its target.
struct Found {
  int bin;
  int witness;
  uint64_t before;
  uint64_t sum;
};

struct Shared {
  uint32_t low[kBins];  ///< of 64-bit sums: shared memory has no atomic addition that wide
  uint32_t high[kBins];
  int32_t witness[kBins];  ///< any token in the bin
  uint64_t of_warp[kWarp];
  uint64_t partial;
  Found found;
  int listed;
  uint64_t list[Sample::kMostAlternatives];
};

__shared__ Shared shared;

/// The blocks that share a row.
struct Team {
#if __CUDA_ARCH__ >= 900
  using Cluster = cooperative_groups::cluster_group;
  static PACKDOT_DEVICE int size() { return Cluster::num_blocks(); }
  static PACKDOT_DEVICE int rank() { return Cluster::block_rank(); }
  static PACKDOT_DEVICE void sync() { size() > 1 ? Cluster::sync() : __syncthreads(); }
  static PACKDOT_DEVICE Shared& of(int rank) { return *Cluster::map_shared_rank(&shared, rank); }
#else
  static PACKDOT_DEVICE int size() { return 1; }
  static PACKDOT_DEVICE int rank() { return 0; }
  static PACKDOT_DEVICE void sync() { __syncthreads(); }
  static PACKDOT_DEVICE Shared& of(int /*rank*/) { return shared; }
#endif
  static PACKDOT_DEVICE int row() { return blockIdx.x / size(); }
  static PACKDOT_DEVICE int thread() { return rank() * kThreads + threadIdx.x; }
  static PACKDOT_DEVICE int threads() { return size() * kThreads; }

  /// Every thread gets the result. Zero must be neutral.
  template <class T, class Combine>
  static PACKDOT_DEVICE T reduce(T value, Combine combine) {
    sync();
    value = reduce_block(value, combine);
    if (threadIdx.x == 0) memcpy(&shared.partial, &value, sizeof(T));
    sync();
    T part = {};
    if (threadIdx.x % kWarp < size()) memcpy(&part, &of(threadIdx.x % kWarp).partial, sizeof(T));
    return reduce_lanes(part, combine);
  }
};

/// Ordered as the tokens rank.
PACKDOT_DEVICE uint64_t key_of(float drop, int token) {
  return uint64_t{__float_as_uint(drop)} << 32 | static_cast<uint32_t>(token);
}

/// What a token adds to a running sum.
struct Measure {
  float scale;
  uint64_t last_key = UINT64_MAX;
  bool counts = false;  ///< one for each token, in place of its weight

  PACKDOT_DEVICE uint32_t operator()(float drop, int token) const {
    if (scale > 0 && !has_weight(drop, scale)) return 0;
    return counts ? 1 : key_of(drop, token) <= last_key ? weight_of(drop, scale) : 0;
  }
};

/// A row of logits. Every thread of the team makes the same calls.
class Ranking {
 public:
  PACKDOT_DEVICE Ranking(const float* logits, int count) : logits_(logits), count_(count) {
    float own = -INFINITY;
    int own_token = 0;
    bool finite = true;
    for_each([&](int token, float logit) {
      finite &= isfinite(logit);
      if (logit > own) own = logit, own_token = token;
    });
    const auto larger = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
    const uint64_t key = uint64_t{rank_of(own)} << 32 | ~static_cast<uint32_t>(own_token);
    const uint64_t best = Team::reduce(finite ? key : UINT64_MAX, larger);
    finite_ = best != UINT64_MAX;
    top_token_ = static_cast<int>(~best);
    top_ = logits_[top_token_];
  }

  PACKDOT_DEVICE bool finite() const { return finite_; }
  PACKDOT_DEVICE int top_token() const { return top_token_; }
  PACKDOT_DEVICE float top() const { return top_; }
  /// Adding zero keeps a drop from being -0.
  PACKDOT_DEVICE float drop(float logit) const { return top_ + 0.0F - logit; }
  PACKDOT_DEVICE float drop_of(int token) const { return drop(logits_[token]); }

  /// A thread gets its tokens in ascending order.
  template <class Body>
  PACKDOT_DEVICE void for_each(Body body) const {
    const int threads = Team::threads();
    const int fours = reinterpret_cast<uintptr_t>(logits_) % 16 == 0 ? count_ / 4 : 0;
    const auto load = [&](int index) {
      return index < fours ? reinterpret_cast<const float4*>(logits_)[index] : float4{};
    };
    float4 next = load(Team::thread());
    float4 later = load(Team::thread() + threads);
#pragma unroll 1
    for (int index = Team::thread(); index < fours; index += threads) {
      const float4 four = next;
      next = later;
      later = load(index + 2 * threads);
      body(4 * index, four.x);
      body(4 * index + 1, four.y);
      body(4 * index + 2, four.z);
      body(4 * index + 3, four.w);
    }
#pragma unroll 1
    for (int token = 4 * fours + Team::thread(); token < count_; token += threads)
      body(token, logits_[token]);
  }

  /// A thread's two bins of a histogram, with the running sums around them.
  struct Bins {
    uint64_t before, between, after, total;
  };

  struct Survey {
    Bins bins;
    uint64_t own_above;  ///< the sum of this thread's measures that reach `least`
  };

  /// The first histogram, which serves any number of selects.
  PACKDOT_DEVICE Survey survey(Measure measure, uint32_t least) const {
    uint64_t above = 0;
    const Bins bins = histogram([&](int token, float logit) {
      const float below = drop(logit);
      const int bin = static_cast<int>(__float_as_uint(below) - kFirstDrop) >> kFirstShift;
      const uint32_t amount = measure(below, token);
      if (amount >= least) above += amount;
      add(min(max(bin, 0), kBins - 1), amount);
    });
    return {bins, above};
  }

  struct Selected {
    int token;
    uint64_t sum;  ///< up to and with the token
  };

  /// Where the running sum of `measure` passes `target`, which is below the survey's total.
  PACKDOT_DEVICE Selected select(Bins surveyed, uint64_t target, Measure measure) const {
    const uint32_t first_measure = measure(0.0F, top_token_);
    if (target < first_measure) return {top_token_, first_measure};
    const Found coarse = find_bin(surveyed, target);
    const int bin = coarse.bin;
    uint64_t before = coarse.before;
    // The drops that are left and, once that is only one, the tokens.
    uint32_t first = bin == 0 ? 0 : kFirstDrop + (bin << kFirstShift);
    uint32_t span = (bin == kBins - 1 ? 1U << 31 : kFirstDrop + ((bin + 1) << kFirstShift)) - first;
    uint32_t first_token = 0;
    uint32_t tokens = count_;
    for (;;) {
      const bool tied = span == 1;
      const int shift = max(32 - __clz((tied ? tokens : span) - 1) - kBinBits, 0);
      const Bins bins = histogram([&](int token, float logit) {
        const uint32_t further = __float_as_uint(drop(logit)) - first;
        if (further >= span || token - first_token >= tokens) return;
        const int own = (tied ? token - first_token : further) >> shift;
        if (add(own, measure(drop(logit), token))) atomicExch(&shared.witness[own], token);
      });
      const Found fine = find_bin(bins, target - before);
      before += fine.before;
      if (fine.sum == measure(drop_of(fine.witness), fine.witness))
        return {fine.witness, before + fine.sum};
      const uint32_t skipped = static_cast<uint32_t>(fine.bin) << shift;
      if (tied) {
        first_token += skipped;
        tokens = min(tokens - skipped, 1U << shift);
      } else {
        first += skipped;
        span = min(span - skipped, 1U << shift);
      }
    }
  }

 private:
  PACKDOT_DEVICE bool add(int bin, uint32_t amount) const {
    if (amount == 0) return false;
    if (atomicAdd(&shared.low[bin], amount) > ~amount) atomicAdd(&shared.high[bin], 1U);
    return true;
  }

  template <class Body>
  PACKDOT_DEVICE Bins histogram(Body body) const {
    Team::sync();
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
      shared.low[bin] = shared.high[bin] = 0;
      shared.witness[bin] = 0;
    }
    __syncthreads();
    for_each(body);
    Team::sync();
    uint64_t first = 0;
    uint64_t second = 0;
#pragma unroll 4
    for (int rank = 0; rank < Team::size(); ++rank) {
      const Shared& other = Team::of(rank);
      const uint2 low = reinterpret_cast<const uint2*>(other.low)[threadIdx.x];
      const uint2 high = reinterpret_cast<const uint2*>(other.high)[threadIdx.x];
      first += uint64_t{high.x} << 32 | low.x;
      second += uint64_t{high.y} << 32 | low.y;
    }
    const auto [before, total] = scan_block(first + second, shared.of_warp);
    return {before, before + first, before + first + second, total};
  }

  /// The witness is that of the latest histogram.
  PACKDOT_DEVICE Found find_bin(const Bins& bins, uint64_t target) const {
    __syncthreads();
    if (bins.before <= target && target < bins.after) {
      const bool second = target >= bins.between;
      Found found = {static_cast<int>(2 * threadIdx.x + second), 0,
                     second ? bins.between : bins.before};
      found.sum = (second ? bins.after : bins.between) - found.before;
#pragma unroll 4
      for (int rank = 0; rank < Team::size(); ++rank)
        found.witness = max(found.witness, Team::of(rank).witness[found.bin]);
      shared.found = found;
    }
    __syncthreads();
    return shared.found;
  }

  const float* logits_;
  int count_;
  bool finite_;
  int top_token_;
  float top_;
};

// These take copies, which stay in registers.
__device__ __noinline__ Ranking::Survey survey(Ranking ranking, Measure measure,
                                               uint32_t least = 0) {
  return ranking.survey(measure, least);
}

__device__ __noinline__ Ranking::Selected select(Ranking ranking, Ranking::Bins surveyed,
                                                 uint64_t target, Measure measure) {
  return ranking.select(surveyed, target, measure);
}

/// The key of the k-th token, or above all keys if fewer have a weight. At a scale of 0, all do.
PACKDOT_DEVICE uint64_t kth_key(const Ranking& ranking, int k, float scale) {
  const Measure one = {.scale = scale, .counts = true};
  const Ranking::Bins surveyed = survey(ranking, one).bins;
  if (surveyed.total <= static_cast<uint64_t>(k)) return UINT64_MAX;
  const int token = select(ranking, surveyed, k - 1, one).token;
  return key_of(ranking.drop_of(token), token);
}

/// `plain` itself, unless the row has biases or a mask.
PACKDOT_DEVICE Ranking with_changes(const SampleArgs& args, const SampleSettings& row,
                                    const Ranking& plain) {
  const int64_t first = max(row.first_bias, 0);
  const int64_t end = std::min(first + row.biases, args.bias_count);
  const bool masked = row.mask >= 0 && row.mask < args.mask_count;
  if (first >= end && !masked) return plain;
  float* const changed = args.changed + Team::row() * args.changed_stride;
  const auto* const mask = reinterpret_cast<const uint32_t*>(args.masks.row(masked ? row.mask : 0));
#pragma unroll 2
  for (int token = 4 * Team::thread(); token < args.cols; token += 4 * Team::threads()) {
    Floats<4> four = load_floats(args.x, Team::row(), token, args.cols - token);
    const uint32_t allowed = masked ? mask[token / 32] >> token % 32 : ~0U;
    for (int i = 0; i < 4; ++i) four.v[i] = allowed >> i & 1 ? four.v[i] : kBanned;
    store_aligned(changed + token, DType::F32, four);
  }
  Team::sync();
  for (int64_t i = first + Team::thread(); i < end; i += Team::threads()) {
    const auto bias = *reinterpret_cast<const LogitBias*>(args.biases.row(i));
    if (bias.token >= 0 && bias.token < args.cols)
      changed[bias.token] = biased(changed[bias.token], bias, row);
  }
  Team::sync();
  return {changed, args.cols};
}

PACKDOT_DEVICE int draw(const Ranking& ranking, const SampleSettings& row) {
  if (ranking.top() <= kBanned) return Sample::kNoneAllowed;
  if (is_greedy(row)) return ranking.top_token();
  const float scale = scale_of(row);
  const Measure weight = {scale, row.top_k > 0 ? kth_key(ranking, row.top_k, scale) : UINT64_MAX};
  const auto [surveyed, own_above] = survey(ranking, weight, least_weight(row));
  uint64_t kept = row.min_p > 0
                      ? Team::reduce(own_above, [](uint64_t a, uint64_t b) { return a + b; })
                      : surveyed.total;
  // Top-p can only lower what min-p keeps if its own target is below that.
  if (row.top_p < 1 && top_p_target(row, surveyed.total) < kept)
    kept = std::min(kept, select(ranking, surveyed, top_p_target(row, surveyed.total), weight).sum);
  return select(ranking, surveyed, part_of(kept, row.uniform), weight).token;
}

PACKDOT_DEVICE void write_logprobs(const SampleArgs& args, const Ranking& ranking, int token,
                                   int listed) {
  if (threadIdx.x == 0) shared.listed = 0;
  const uint64_t last = listed > 0 ? kth_key(ranking, listed, 0) : 0;
  Shared& first = Team::of(0);
  float sum = 0;
  ranking.for_each([&](int each, float logit) {
    const float drop = ranking.drop(logit);
    sum += fast_exp2(-kLog2E * drop);
    if (key_of(drop, each) <= last && listed > 0)
      first.list[atomicAdd(&first.listed, 1)] = key_of(drop, each);
  });
  const float log_sum = logf(Team::reduce(sum, Sum()));
  if (Team::rank() > 0) return;
  auto* const out = reinterpret_cast<float*>(args.logprobs.row(Team::row()));
  if (threadIdx.x == 0) out[0] = -ranking.drop_of(token) - log_sum;
  if (threadIdx.x >= listed) return;
  const uint64_t key = shared.list[threadIdx.x];
  int place = 0;
  for (int other = 0; other < listed; ++other) place += shared.list[other] < key;
  reinterpret_cast<int32_t*>(args.alternatives.row(Team::row()))[place] = static_cast<int32_t>(key);
  out[1 + place] = -__uint_as_float(key >> 32) - log_sum;
}

__global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ SampleArgs args) {
  start_next_kernel();
  wait_for_previous_kernel();
  const auto row = *reinterpret_cast<const SampleSettings*>(args.settings.row(Team::row()));
  const auto* const logits = reinterpret_cast<const float*>(args.x.row(Team::row()));
  const Ranking plain(logits, args.cols);
  int token = row.token;
  if (!plain.finite()) {
    token = Sample::kNotFinite;
  } else if (token < 0 || token >= args.cols) {
    token = draw(with_changes(args, row, plain), row);
  }
  if (Team::thread() == 0) args.tokens[Team::row()] = token;
  if (token >= 0 && args.logprobs && row.alternatives >= 0)
    write_logprobs(args, plain, token, min(row.alternatives, args.most_alternatives));
  Team::sync();  // the others may still be reading this block's shared memory
}

}  // namespace

Kernel<SampleArgs> sample_kernel() { return make_kernel<SampleArgs>(sample, "sample"); }

}  // namespace packdot::cuda
