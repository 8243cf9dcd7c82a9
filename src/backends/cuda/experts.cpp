#include "backends/cuda/experts.h"

#include <bit>

#include "backends/cuda/expert_matvec.h"
#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/norm.h"
#include "backends/cuda/repack.h"
#include "backends/cuda/route.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

static_assert(kMaxExperts <= ScatterArgs::kThreads && kMaxChosenExperts <= kWarp);

/// Longer batches go in bands of this many pairs, which bounds the workspace.
constexpr int64_t kBandPairs = 49152;

SchemeId scheme_id(const MatrixSegment& segment) { return segment.layout.scheme; }

const MatrixSegment& down_of(const Experts& op) { return op.down.data().segments.front(); }

int64_t count_pairs(const Experts& op) { return op.experts.rows * op.experts.cols; }

Experts band_of(Experts op, int64_t first, int64_t count) {
  for (Tensor* tensor : {&op.x, &op.experts, &op.shares, &op.y, &op.residual}) {
    if (*tensor) *tensor = tensor->slice_rows(first, count);
  }
  if (op.route) {
    op.route->x = op.x;
    op.route->experts = op.experts;
    op.route->shares = op.shares;
  }
  return op;
}

/// With aligned rows.
Tensor take_tensor(Launcher& launcher, DType type, int64_t rows, int64_t cols) {
  const int64_t stride = round_up(cols, 8);
  return {launcher.take_workspace<std::byte>(rows * stride * size_of(type)), type, rows, cols,
          stride};
}

/// Unlike rows_of, this keeps the pitch and the type in a dry run, which has no memory.
Rows taken_rows(const Tensor& tensor) {
  return {tensor ? tensor.row(0) : nullptr, tensor.stride * size_of(tensor.type), tensor.type};
}

/// With a route, the router's product rounds the tokens, and the choice follows it.
Prepared prepare_input(Launcher& launcher, const Experts& op, Operand operand) {
  if (op.route) {
    const Rows x = taken_rows(take_tensor(launcher, DType::BF16, op.x.rows, op.x.cols));
    auto* factors = launcher.take_workspace<float>(op.x.rows);
    launch_choose(launcher, *op.route, launch_router(launcher, *op.route, x, op.norm), factors);
    return {Operand::Bf16, x, factors};
  }
  return prepare_tokens(launcher, {.x = rows_of(op.x),
                                   .rows = op.x.rows,
                                   .length = op.x.cols,
                                   .weight = rows_of(op.norm.weight),
                                   .eps = op.norm.eps,
                                   .operand = operand});
}

/// Runs `product(segment, epilogue)` for the gates and ups, and gives the input of the last
/// product.
template <class Product>
Prepared gated(Launcher& launcher, const Experts& op, int64_t rows, Operand operand,
               Product product) {
  const int64_t width = op.down.cols();
  const Tensor hidden = take_tensor(launcher, op.down.preferred_input(), rows, width);
  const std::vector<MatrixSegment>& segments = op.gate_up.data().segments;
  if (op.gate_up.uniform()) {
    product(segments.front(), {.bias = rows_of(op.gate_up_bias),
                               .y = taken_rows(hidden),
                               .swiglu = true,
                               .activation = op.activation});
  } else {
    const Tensor both = take_tensor(launcher, DType::F32, rows, 2 * width);
    for (const int half : {0, 1}) {
      const auto own = [&](const Tensor& all) { return all.slice_cols(half * width, width); };
      product(segments[half], {.bias = op.gate_up_bias ? rows_of(own(op.gate_up_bias)) : Rows(),
                               .y = taken_rows(own(both))});
    }
    encode(launcher, SwiGlu{both, hidden, op.activation});
  }
  return prepare_tokens(
      launcher, {.x = taken_rows(hidden), .rows = rows, .length = width, .operand = operand});
}

void launch_combine(Launcher& launcher, const Experts& op, const Rows& outputs,
                    const int32_t* slots = nullptr) {
  const CombineArgs args = {.choices = choices_of(op, op.down.experts()),
                            .slots = slots,
                            .outputs = outputs,
                            .cols = static_cast<int>(op.y.cols),
                            .residual = rows_of(op.residual),
                            .y = rows_of(op.y)};
  launcher.launch(combine_kernel(), {op.y.rows * args.token_blocks(), CombineArgs::kThreads}, args);
}

ExpertProduct product_of(const Experts& op, const MatrixSegment& segment, const Prepared& x,
                         const Epilogue& epilogue) {
  return {.weights = tiled(segment),
          .choices = choices_of(op, op.down.experts()),
          .last = &segment == &down_of(op),
          .x = x.x,
          .scales = x.scales,
          .epilogue = epilogue};
}

void multiply_pair_by_pair(Launcher& launcher, const Experts& op) {
  Router router = {};
  Prepared x = {};
  if (op.route) {
    x.x = taken_rows(take_tensor(launcher, DType::BF16, op.x.rows, op.x.cols));
    router = launch_router(launcher, *op.route, x.x, op.norm);
  }
  const MatrixSegment& down = down_of(op);
  const Prepared hidden =
      gated(launcher, op, count_pairs(op), operand_of(scheme_id(down)),
            [&](const MatrixSegment& segment, const Epilogue& epilogue) {
              if (!op.route) x = prepare_input(launcher, op, operand_of(scheme_id(segment)));
              launch_pair_matvec(launcher, scheme_id(segment), product_of(op, segment, x, epilogue),
                                 op.x.rows, router);
            });
  launch_pair_matvec(
      launcher, scheme_id(down),
      product_of(op, down, hidden, adding({.bias = rows_of(op.down_bias)}, op.residual, op.y)),
      op.x.rows);
}

void multiply_expert_by_expert(Launcher& launcher, const Experts& op) {
  const MatrixSegment& down = down_of(op);
  const Prepared hidden = gated(
      launcher, op, count_pairs(op), operand_of(scheme_id(down)),
      [&](const MatrixSegment& segment, const Epilogue& epilogue) {
        const Prepared x = prepare_input(launcher, op, operand_of(scheme_id(segment)));
        launch_expert_matvec(launcher, scheme_id(segment), product_of(op, segment, x, epilogue),
                             op.x.rows, product_of(op, down, {}, {}));
      });
  const Rows outputs = taken_rows(take_tensor(launcher, DType::F32, count_pairs(op), op.y.cols));
  launch_expert_matvec(launcher, scheme_id(down),
                       product_of(op, down, hidden, {.bias = rows_of(op.down_bias), .y = outputs}),
                       op.x.rows);
  launch_combine(launcher, op, outputs);
}

/// Whether `suits` holds for all of the op's weights.
bool all_suit(const Gpu& gpu, const Experts& op, const auto& suits) {
  const auto own = [&](const MatrixSegment& segment) {
    return suits(gpu, scheme_id(segment), product_of(op, segment, {}, {}), op.x.rows);
  };
  return own(down_of(op)) && std::ranges::all_of(op.gate_up.data().segments, own);
}

/// Sorts the pairs by expert, multiplies each expert's run of them, and adds up each token's.
class SortedExperts {
 public:
  SortedExperts(Launcher& launcher, const Experts& op)
      : launcher_(launcher), op_(op), pairs_(count_pairs(op)), runs_{.tokens = run_tokens()} {
    const int64_t busy = std::min<int64_t>(op.down.experts(), pairs_);
    slot_step_ = runs_.tokens > kMostUnpaddedRun ? kPaddedRunStep : 1;
    slots_ = pairs_ + busy * (slot_step_ - 1);
    runs_.most = static_cast<int>(busy + (pairs_ - busy) / runs_.tokens);
    runs_.list = launcher.take_workspace<ExpertRun>(runs_.most);
    slot_of_pair_ = launcher.take_workspace<int32_t>(pairs_);
  }

  void run() {
    const MatrixSegment& down = down_of(op_);
    const Prepared hidden = gated(launcher_, op_, slots_, operand_for(down),
                                  [&](const MatrixSegment& segment, const Epilogue& epilogue) {
                                    const Prepared x =
                                        prepare_input(launcher_, op_, operand_for(segment));
                                    multiply(segment, scatter(x), epilogue, Turn::Leads);
                                  });
    // For a prompt, writing these and reading them back would take a third as long as the products.
    const DType type = slot_step_ > 1 ? op_.down.preferred_input() : DType::F32;
    const Rows outputs = taken_rows(take_tensor(launcher_, type, slots_, op_.y.cols));
    multiply(down, hidden, {.bias = rows_of(op_.down_bias), .y = outputs}, Turn::Alone);
    launch_combine(launcher_, op_, outputs, slot_of_pair_);
  }

 private:
  bool uses_gemm(const MatrixSegment& segment) const {
    return suits_gemm(launcher_.gpu(), scheme_id(segment), tiled(segment));
  }

  Operand operand_for(const MatrixSegment& segment) const {
    return uses_gemm(segment) ? gemm_operand_of(scheme_id(segment))
                              : operand_of(scheme_id(segment));
  }

  /// Twice the mean, so that most experts are decoded once, as far as every product has a shape.
  int run_tokens() const {
    const auto wanted = std::bit_ceil<uint64_t>(ceil_div(2 * pairs_, op_.down.experts()));
    int tokens = std::clamp(static_cast<int>(wanted), 16, kBlockShapes.back().tokens);
    for (const Matrix* matrix : {&op_.gate_up, &op_.down}) {
      for (const MatrixSegment& segment : matrix->data().segments) {
        if (uses_gemm(segment)) tokens = std::min(tokens, longest_gemm_run(tiled(segment)));
      }
    }
    return tokens;
  }

  Prepared scatter(const Prepared& x) const {
    const auto tokens = static_cast<int>(op_.x.rows);
    const Choices choices = choices_of(op_, op_.down.experts());
    const int64_t row_bytes = round_up(op_.x.cols * (is_in_bytes(x.operand) ? 1 : 2), 16);
    const auto block_tokens =
        static_cast<int>(std::min<int64_t>(ceil_div(tokens, launcher_.gpu().multiprocessors()),
                                           ScatterArgs::kThreads / choices.per_token));
    const ScatterArgs args = {
        .choices = choices,
        .tokens = tokens,
        .block_tokens = block_tokens,
        .x = x.x,
        .row_bytes = static_cast<int>(row_bytes),
        .scales = x.scales,
        .slot_step = slot_step_,
        .sorted = {launcher_.take_workspace<std::byte>(slots_ * row_bytes), row_bytes, x.x.type},
        .sorted_scales = launcher_.take_workspace<float>(slots_),
        .slots = slot_of_pair_,
        .runs = runs_};
    launcher_.launch(scatter_kernel(), {ceil_div(tokens, block_tokens), ScatterArgs::kThreads},
                     args);
    return {x.operand, args.sorted, x.scales != nullptr ? args.sorted_scales : nullptr};
  }

  void multiply(const MatrixSegment& segment, const Prepared& x, Epilogue epilogue,
                Turn turn) const {
    epilogue.token_scales = x.scales;
    const MatmulArgs args = {tiled(segment), x.x, static_cast<int>(slots_), epilogue, runs_};
    if (!uses_gemm(segment)) return launch_matmul(launcher_, scheme_id(segment), args);
    launch_grouped_gemm(launcher_, scheme_id(segment), args, op_.down.experts(), turn);
  }

  Launcher& launcher_;
  const Experts& op_;
  int64_t pairs_;
  ExpertRuns runs_;
  int slot_step_;
  int64_t slots_;
  int32_t* slot_of_pair_;
};

}  // namespace

bool is_fusable_route(const Experts& op) {
  return op.route && op.gate_up.uniform() &&
         gemm_operand_of(scheme_id(op.gate_up.data().segments.front())) == Operand::Bf16 &&
         router_args_of(*op.route, op.norm).plain();
}

void encode(Launcher& launcher, const Experts& op) {
  if (all_suit(launcher.gpu(), op, suits_pair_matvec)) return multiply_pair_by_pair(launcher, op);
  if (all_suit(launcher.gpu(), op, suits_expert_matvec))
    return multiply_expert_by_expert(launcher, op);
  // Equal bands, since a short one would read all the weights for few tokens.
  const int64_t bands = ceil_div(op.x.rows, kBandPairs / op.experts.cols);
  launcher.for_each_band(op.x.rows, ceil_div(op.x.rows, bands), [&](int64_t first, int64_t count) {
    const Experts band = band_of(op, first, count);
    SortedExperts(launcher, band).run();
  });
}

}  // namespace packdot::cuda
