#include "backends/cuda/kernels/token_attention.cuh"

namespace packdot::cuda {
namespace {

template <int HeadSize, bool WholePages, DType Type = DType::F16, bool LowRank = false>
__global__ void __launch_bounds__(TokenPlan::most_warps(HeadSize) * kWarp, 2)
    token_attention(const __grid_constant__ TokenArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  start_next_kernel();
  TokenBlock<HeadSize, WholePages, Type, LowRank> block(args, shared, TokenTile(args));
  wait_for_previous_kernel();
  block.attend();
  block.write_split();
}

}  // namespace

Kernel<TokenArgs> token_kernel(const TokenPlan& plan, PageCodes keys, DType operands) {
  const auto of_size = [&]<int HeadSize>() {
    if (keys == PageCodes::LowRank) return token_attention<HeadSize, true, DType::F16, true>;
    if (plan.whole_pages) return token_attention<HeadSize, true>;
    return operands == DType::BF16 ? token_attention<HeadSize, false, DType::BF16>
                                   : token_attention<HeadSize, false>;
  };
  return make_kernel<TokenArgs>(plan.head_size == 64    ? of_size.operator()<64>()
                                : plan.head_size == 128 ? of_size.operator()<128>()
                                                        : of_size.operator()<256>(),
                                "token_attention");
}

}  // namespace packdot::cuda
