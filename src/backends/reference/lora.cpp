#include "ops/lora.h"

#include "backends/reference/kernels.h"
#include "core/parallel.h"

namespace packdot::reference {
namespace {

std::vector<double> adapted_product(const AddLora& op, int64_t m) {
  const LoraShape shape(op);
  std::vector<double> t = get_row(op.product, m);
  const int32_t adapter = op.adapters.row<int32_t>(0)[m];
  if (!shape.has(adapter)) return t;
  std::vector<double> x = get_row(op.x, m);
  normalize(x, op.norm);
  std::vector<double> narrow(shape.all_ranks());
  for (int64_t r = 0; r < shape.all_ranks(); ++r)
    narrow[r] = dot(x, get_row(op.a, adapter * shape.all_ranks() + r));
  for (int64_t n = 0; n < op.product.cols; ++n) {
    t[n] += dot(get_row(op.b, adapter * op.product.cols + n),
                std::span(narrow).subspan(shape.part_of(n) * shape.rank));
  }
  return t;
}

}  // namespace

void run(const AddLora& op, int threads) {
  parallel_for(op.y.rows, 1, threads, [&](int64_t first, int64_t end) {
    for (int64_t m = first; m < end; ++m) {
      const std::vector<double> t = adapted_product(op, m);
      for (int64_t n = 0; n < op.y.cols; ++n) {
        const double value = op.swiglu ? activate(op.activation, t[n], t[op.y.cols + n]) : t[n];
        set(op.y, m, n, (op.residual ? get(op.residual, m, n) : 0) + value);
      }
    }
  });
}

}  // namespace packdot::reference
