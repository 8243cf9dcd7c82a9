#include "backends/cpu/kernels.h"
#include "backends/cpu/layout.h"
#include "core/hadamard.h"

PACKDOT_SIMD_BEGIN

namespace {

float* take_row(const Embed& op, Workspace& workspace) {
  return workspace.shared<float>(op.y.cols);
}

}  // namespace

void reserve(const Embed& op, Workspace& workspace) { take_row(op, workspace); }

void run(const Embed& op, Worker& worker, Workspace& workspace) {
  const TiledWeights& table = tiles_of(op.table.data().segments.front());
  const std::span<float> decoded(take_row(op, workspace), op.y.cols);
  // One task, since the table decodes a row at a time.
  for ([[maybe_unused]] const int64_t task : worker.share(1)) {
    for (int64_t m = 0; m < op.y.rows; ++m) {
      const int32_t id = op.ids.row<int32_t>(0)[m];
      if (id >= 0 && id < op.table.rows()) {
        table.decode(id, decoded);
        if (op.rotation > 0) rotate(decoded, op.rotation);
        apply_signs(row_of(decoded.data(), op.y.cols), op.signs);
        copy(row_of(decoded.data(), op.y.cols), row_of(op.y, m));
      } else {
        clear(row_of(op.y, m));
      }
    }
  }
}

PACKDOT_SIMD_END
