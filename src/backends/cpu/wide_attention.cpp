#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/softmax.h"

PACKDOT_SIMD_BEGIN

namespace {

using Memory = SoftmaxMemoryFor<kMaxWideHeadSize>;

template <DType kType>
void attend(const WideAttention& op, int64_t first, Memory& memory) {
  Queries queries = {.count = static_cast<int>(std::min<int64_t>(kTileRows, op.q.rows - first)),
                     .head_size = static_cast<int>(op.q.cols),
                     .scale = 1 / std::sqrt(static_cast<float>(op.q.cols))};
  for (int q = 0; q < queries.count; ++q) {
    queries.rows[q] = row_of(op.q, first + q);
    queries.visible[q] = op.k.rows;
  }
  QueriesInLanes<Memory> softmax(queries, memory);
  for (int64_t key = 0; key < op.k.rows; key += kBlockKeys) {
    const auto count = static_cast<int>(std::min<int64_t>(kBlockKeys, op.k.rows - key));
    softmax.add<kType>({op.k.row(key), op.v.row(key), key, count});
  }
  float output[kMaxWideHeadSize];
  for (int q = 0; q < queries.count; ++q) {
    const SoftmaxState state = softmax.result(q);
    for (int d = 0; d < op.y.cols; ++d) output[d] = state.weighted[d * state.stride] / state.total;
    copy(row_of(output, op.y.cols), row_of(op.y, first + q));
  }
}

}  // namespace

void reserve(const WideAttention& /*op*/, Workspace& workspace) { workspace.own<Memory>(1); }

void run(const WideAttention& op, Worker& worker, Workspace& workspace) {
  Memory& memory = *workspace.own<Memory>(1);
  for (const int64_t tile : worker.share(ceil_div(op.q.rows, kTileRows))) {
    switch (op.k.type) {
      case DType::F16: attend<DType::F16>(op, tile * kTileRows, memory); break;
      case DType::BF16: attend<DType::BF16>(op, tile * kTileRows, memory); break;
      default: attend<DType::F32>(op, tile * kTileRows, memory);
    }
  }
}

PACKDOT_SIMD_END
