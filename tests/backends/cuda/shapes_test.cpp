// Small products reach only a few of the matmul's block shapes, so these ask for each in turn.
#include <cstdlib>

#include "backends/cuda/cuda_test.h"
#include "backends/cuda/kernels/linear.h"
#include "formats/unpack.h"
#include "ops/linear_case.h"
#include "support/refusal.h"

namespace packdot::cuda {
namespace {

Device open_with_shape(const std::string& shape) {
  struct Restore {
    ~Restore() { unsetenv("PACKDOT_CUDA_SHAPE"); }
  } restore;
  setenv("PACKDOT_CUDA_SHAPE", shape.c_str(), 1);
  return Device::open("cuda");
}

class BlockShapes : public OnCuda, public testing::WithParamInterface<size_t> {};

TEST_P(BlockShapes, EveryFormat) {
  const BlockShape& shape = kBlockShapes[GetParam()];
  const Device forced = open_with_shape(std::to_string(GetParam()));
  for (const WeightKind& kind : weight_kinds()) {
    // Two blocks each way, the second ragged, and enough columns to go round the ring.
    const Pipeline pipeline(scheme_of(layout_of(kind.random(1, 1)).scheme), shape);
    const int64_t cols = kind.fit((pipeline.stages + 1) * pipeline.cols + 75);
    const int64_t rows = shape.rows() + 6;
    expect_linear(forced, {.x = activations(DType::BF16, shape.tokens + 3, cols),
                           .parts = {kind.random(rows + 1, cols)},
                           .bias = true,
                           .residual = Residual::InPlace});
    expect_linear(forced, {.x = activations(DType::F32, shape.tokens - 3, kind.fit(100)),
                           .parts = {kind.random(rows, 100)},
                           .output = DType::BF16,
                           .swiglu = true,
                           .gate = true});
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, BlockShapes, testing::Range<size_t>(0, kBlockShapes.size()));

TEST_F(OnCuda, TheShapeAskedForIsTheOneDescribed) {
  const Device forced = open_with_shape("4");
  const Buffer x = forced.allocate(DType::F32, 1, 256);
  const Buffer y = forced.allocate(DType::F32, 1, 16);
  EXPECT_EQ(forced.describe(Linear{x, forced.load(random_matrix(Format::Q4_K, 16, 256, 1)), y}),
            "norm + matmul(int4_super, 64 rows x 32 tokens)");
  EXPECT_TRUE(refuses([] { open_with_shape("wide"); }, "PACKDOT_CUDA_SHAPE must be 0 to"));
}

}  // namespace
}  // namespace packdot::cuda
