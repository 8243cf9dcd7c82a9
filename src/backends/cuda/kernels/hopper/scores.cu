// A block is one warpgroup, which decodes, multiplies and takes maxima in turn. Several share a
// multiprocessor, so the tensor cores work for one while the others do the rest.
//
//   cp.async   | slice n of the next block of keys replaces the one just read |
//   a block    | decode FP4 in registers | wgmma with the queries | maxima | decode ...
//   another             | maxima | decode FP4 in registers | wgmma with the queries | ...
#include "backends/cuda/kernels/hopper/panels.cuh"
#include "backends/cuda/kernels/hopper/wgmma.cuh"
#include "backends/cuda/kernels/scores.cuh"

namespace packdot::cuda {
namespace {

template <size_t Shape>
class QueriesInPanels {
 public:
  static constexpr ScoreShape kShape = kScoreShapes[Shape];

  PACKDOT_DEVICE explicit QueriesInPanels(std::byte* shared) : shared_(shared) {}

  template <class QuarterFrom>
  PACKDOT_DEVICE void load(QuarterFrom quarter_from) const {
    constexpr int kOctets = kShape.queries / 8 / ScoreShape::kWarps;
    const int lane = threadIdx.x % kWarp, first = warp_index() * 8 * kOctets;
    decltype(quarter_from(0)) quarters[kOctets];
#pragma unroll
    for (int n = 0; n < kOctets; ++n) quarters[n] = quarter_from(first + 8 * n);
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      uint32_t pairs[kIndexSize / 8];
      quarters[n].decode(pairs);
#pragma unroll
      for (int i = 0; i < kIndexSize / 8; ++i) {
        *reinterpret_cast<uint32_t*>(
            shared_ + Panels::offset(first + 8 * n + lane / 4, 8 * i + lane % 4 * 2)) = pairs[i];
      }
    }
    fence_proxy_async();
  }

  /// The maxima of one part of the queries are taken while the next is multiplied.
  template <class Meanwhile, class Take>
  PACKDOT_DEVICE void multiply(KeyOperand& keys, Meanwhile meanwhile, Take take) const {
    constexpr int kPart = kShape.part, kParts = kShape.queries / kPart;
    SharedOperand queries(shared_);
    if constexpr (kParts > 1) queries.pin();
    float products[2][kPart / 2];
    const auto start = [&](int part) {
      if (part >= kParts) return;
      begin_products();
#pragma unroll
      for (int step = 0; step < kIndexSize / 16; ++step) {
        wgmma<Product::Bf16>(products[part % 2], keys[step],
                             queries.at(part * kPart * kPanelBytes + Panels::step_along(step)),
                             step > 0);
      }
      commit_products();
    };
    pin(keys);
    start(0), start(1);
    meanwhile();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      part + 1 < kParts ? wait_for_products<1>() : wait_for_products<0>();
      pin(products[part % 2]);
      take_products(products[part % 2], part * kPart / 4, take);
      start(part + 2);
    }
    pin(keys);
  }

 private:
  using Panels = PanelRows<kShape.queries>;

  std::byte* shared_;
};

}  // namespace

Kernel<ScoreArgs> hopper_scores_kernel(Fp4Format format, size_t shape) {
  return scores_kernel_among<QueriesInPanels, 3, 4, 5, 6>(format, shape, "wgmma_scores");
}

}  // namespace packdot::cuda
