#include "backends/cuda/expert_matvec.h"

#include "backends/cuda/kernels/hopper/matvec.h"
#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {
namespace {

/// A block leaves room for at least one more, of this kernel or the next.
int64_t shared_room(const Gpu& gpu) { return std::min(gpu.most_shared_bytes(), kHalfSharedBytes); }

struct PairLayout {
  PairLayout(const Gpu& gpu, SchemeId id, const ExpertProduct& product, int64_t tokens) {
    const StreamPlan plan(scheme_of(id));
    const int terms = product.last ? product.choices.per_token : 1;
    const int parts = plan.parts(product.weights.cols);
    rings_at =
        PairMatvecArgs::kHeaderBytes + int64_t{terms} * plan.token_pitch(product.weights.cols);
    blocks = tokens * product.choices.per_token / terms * product.weights.tile_count();
    const int64_t room = (shared_room(gpu) - rings_at) / terms;
    // The first product has many blocks. The last has few, and is quickest with a warp for each
    // part. A second wave would pay the latency again, so blocks shrink if that lets all be
    // resident.
    int most =
        product.last ? std::min(PairMatvecArgs::kMostWarps / terms, kMostSplits) : kFirstSplits;
    const auto resident = static_cast<int>(PairMatvecArgs::kMostWarps / terms /
                                           ceil_div(blocks, gpu.multiprocessors()));
    if (resident >= kLeastSplits) most = std::min(most, resident);
    const bool one_round = parts <= most && int64_t{parts} * plan.part.bytes() <= room;
    ring_bytes = one_round ? plan.part.bytes() : plan.ring_bytes();
    splits = static_cast<int>(std::clamp<int64_t>(room / ring_bytes, 0, std::min(most, parts)));
    warps = splits * terms;
  }

  static constexpr int kLeastSplits = 2;
  static constexpr int kFirstSplits = 4;
  static constexpr int kMostSplits = 8;

  int64_t blocks;
  int64_t rings_at;
  int ring_bytes;
  int splits;  ///< 0 if the tokens and a ring for each do not fit
  int warps;
};

/// How many tokens fit beside the rings.
int64_t tokens_that_fit(const Gpu& gpu, const StreamPlan& plan, int cols) {
  using Args = ExpertMatvecArgs;
  const int64_t room =
      shared_room(gpu) - Args::kHeaderBytes - int64_t{Args::kWarps} * plan.ring_bytes();
  return std::min<int64_t>(room / plan.token_pitch(cols), Args::kMostTokens);
}

/// What is left lets the small kernels around a product start early.
constexpr int kGroupedSharedBytes = 200 * 1024;

/// None if Hopper's kernel does not suit.
std::optional<GroupedMatvecArgs> plan_grouped_matvec(const Gpu& gpu, const ExpertProduct& product,
                                                     int64_t tokens) {
  using Args = GroupedMatvecArgs;
  static_assert(ExpertMatvecArgs::kMostPairs <= Args::kMostPairs);
  // One stage is multiplied while the others are on their way.
  constexpr int kLeastStages = 3;
  Args args = {.product = product,
               .pairs = static_cast<int>(tokens * product.choices.per_token),
               .splits = static_cast<int>(ceil_div(product.weights.cols, Args::kWarpCols))};
  const int stages =
      std::min((kGroupedSharedBytes - Args::kHeaderBytes) / args.stage_bytes(), Args::kMostStages);
  if (!gpu.hopper() || product.weights.cols % kSlab != 0 || args.splits > Args::kMostSplits ||
      stages < kLeastStages) {
    return std::nullopt;
  }
  args.teams = std::min(Args::kMostWarps / (args.splits + 1), stages / kLeastStages);
  args.stages = stages / args.teams;
  return args;
}

}  // namespace

bool suits_pair_matvec(const Gpu& gpu, SchemeId id, const ExpertProduct& product, int64_t tokens) {
  // With more pairs, too many experts would be read twice.
  const Choices& choices = product.choices;
  return (tokens == 1 || 8 * tokens * choices.per_token <= choices.among) &&
         PairLayout(gpu, id, product, tokens).splits > 0;
}

void launch_pair_matvec(Launcher& launcher, SchemeId id, ExpertProduct product, int64_t tokens,
                        const Router& router) {
  const StreamPlan plan(scheme_of(id));
  const PairLayout layout(launcher.gpu(), id, product, tokens);
  const auto rings_at = static_cast<int>(layout.rings_at);
  product.token_pitch = plan.token_pitch(product.weights.cols);
  launcher.launch(kernels_of<SchemeKernels>(id).pair_matvec,
                  {layout.blocks, layout.warps * kWarp,
                   rings_at + std::max(layout.warps * layout.ring_bytes, router.scratch_bytes())},
                  {product, router, layout.splits, rings_at, layout.ring_bytes});
  launcher.detail("{}, {} splits", scheme_of(id).name, layout.splits);
}

bool suits_expert_matvec(const Gpu& gpu, SchemeId id, const ExpertProduct& product,
                         int64_t tokens) {
  // Up to half of what fits on average, few experts take a second round.
  const int64_t pairs = tokens * product.choices.per_token;
  const int64_t fit = tokens_that_fit(gpu, StreamPlan(scheme_of(id)), product.weights.cols);
  return pairs <= ExpertMatvecArgs::kMostPairs && 2 * pairs <= fit * product.choices.among;
}

void launch_expert_matvec(Launcher& launcher, SchemeId id, ExpertProduct product, int64_t tokens,
                          const std::optional<ExpertProduct>& next) {
  if (auto args = plan_grouped_matvec(launcher.gpu(), product, tokens)) {
    if (const auto after =
            next ? plan_grouped_matvec(launcher.gpu(), *next, tokens) : std::nullopt) {
      // What memory gives a multiprocessor while one block ends and the next starts.
      constexpr int kPrefetchedBytes = 64 * 1024;
      args->next = {
          next->weights, after->teams,
          static_cast<int>(ceil_div(kPrefetchedBytes, after->teams * next->weights.tile_bytes))};
    }
    launcher.launch(kernels_of<MatvecKernels>(id).grouped_matvec,
                    {launcher.gpu().multiprocessors(), args->teams * (args->splits + 1) * kWarp,
                     kGroupedSharedBytes},
                    *args);
    return launcher.detail("{}, {} teams, {} stages", scheme_of(id).name, args->teams,
                           args->stages);
  }
  using Args = ExpertMatvecArgs;
  const StreamPlan plan(scheme_of(id));
  const auto most_tokens = static_cast<int>(
      std::min(tokens_that_fit(launcher.gpu(), plan, product.weights.cols), tokens));
  constexpr int kWarps = Args::kWarps;
  product.token_pitch = plan.token_pitch(product.weights.cols);
  launcher.launch(
      kernels_of<SchemeKernels>(id).expert_matvec,
      {product.choices.among * ceil_div(product.weights.tile_count(), kWarps), kWarps * kWarp,
       Args::kHeaderBytes + most_tokens * product.token_pitch + kWarps * plan.ring_bytes()},
      {product, static_cast<int>(tokens * product.choices.per_token), most_tokens});
  launcher.detail("{}, {} tokens", scheme_of(id).name, most_tokens);
}

}  // namespace packdot::cuda
