#include "backends/cuda/expert_matvec.h"

#include "backends/cuda/kernels/shards.h"

namespace packdot::cuda {
namespace {

int tune(const char* name, int fallback) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : fallback;
}

/// A block leaves room for at least one more, of this kernel or the next.
int64_t shared_room(const Gpu& gpu) { return std::min(gpu.most_shared_bytes(), kHalfSharedBytes); }

struct PairLayout {
  PairLayout(const Gpu& gpu, SchemeId id, const ExpertProduct& product) {
    const StreamPlan plan(scheme_of(id));
    const int terms = product.last ? product.choices.per_token : 1;
    const int parts = plan.parts(product.weights.cols);
    rings_at =
        PairMatvecArgs::kHeaderBytes + int64_t{terms} * plan.token_pitch(product.weights.cols);
    const int64_t room = (shared_room(gpu) - rings_at) / terms;
    const int most = std::min(PairMatvecArgs::kMostWarps / terms, tune("T_GS", 4));
    if (parts <= most && int64_t{parts} * plan.part.bytes() <= room &&
        (product.last || tune("T_GS", 4) > 4)) {
      splits = parts;
      ring_bytes = plan.part.bytes();
    } else {
      splits =
          static_cast<int>(std::clamp<int64_t>(room / plan.ring_bytes(), 0, std::min(most, parts)));
      ring_bytes = plan.ring_bytes();
    }
    warps = splits * terms;
  }

  int64_t rings_at;
  int ring_bytes;
  int splits;  ///< 0 if the tokens and a ring for each do not fit
  int warps;
};

/// How many tokens fit beside the rings.
int64_t tokens_that_fit(const Gpu& gpu, const StreamPlan& plan, int cols) {
  using Args = ExpertMatvecArgs;
  const int64_t room =
      shared_room(gpu) - Args::kHeaderBytes - int64_t{Args::kMostWarps} * plan.ring_bytes();
  return std::min<int64_t>(room / plan.token_pitch(cols), tune("T_MT", Args::kMostTokens));
}

}  // namespace

bool suits_pair_matvec(const Gpu& gpu, SchemeId id, const ExpertProduct& product, int64_t tokens) {
  // With more pairs, too many experts would be read twice.
  const Choices& choices = product.choices;
  return (tokens == 1 || tune("T_PF", 8) * tokens * choices.per_token <= choices.among) &&
         PairLayout(gpu, id, product).splits > 0;
}

void launch_pair_matvec(Launcher& launcher, SchemeId id, ExpertProduct product, int64_t tokens,
                        const Router& router, const TiledMatrix& ahead) {
  const StreamPlan plan(scheme_of(id));
  const PairLayout layout(launcher.gpu(), id, product);
  const auto rings_at = static_cast<int>(layout.rings_at);
  const int64_t rows = tokens * (product.last ? 1 : product.choices.per_token);
  product.token_pitch = plan.token_pitch(product.weights.cols);
  const int64_t blocks = rows * product.weights.tile_count();
  int shared_bytes = rings_at + std::max(layout.warps * layout.ring_bytes, router.scratch_bytes());
  if (!product.last && tune("T_PAD", 0))
    shared_bytes = std::max<int>(shared_bytes, 228 * 1024 / (ceil_div(blocks, 132) + 1));
  launcher.launch(
      kernels_of<SchemeKernels>(id).pair_matvec,
      {.blocks = blocks,
       .threads = layout.warps * kWarp,
       .shared_bytes = shared_bytes,
       .spread = product.last && tune("T_DSP", 0)},
      {product, router, layout.splits, rings_at, layout.ring_bytes, ahead,
       static_cast<int>(round_up(ceil_div(ahead.bytes(), product.weights.tile_count()), 256)),
       tune("T_AH", 0)});
  launcher.detail("{}, {} splits", scheme_of(id).name, layout.splits);
}

bool suits_expert_matvec(const Gpu& gpu, SchemeId id, const ExpertProduct& product,
                         int64_t tokens) {
  // Up to half of what fits on average, few experts take a second round.
  const int64_t pairs = tokens * product.choices.per_token;
  const int64_t fit = tokens_that_fit(gpu, StreamPlan(scheme_of(id)), product.weights.cols);
  return pairs <= ExpertMatvecArgs::kMostPairs &&
         tune("T_EF", 2) * pairs <= fit * product.choices.among;
}

void launch_expert_matvec(Launcher& launcher, SchemeId id, ExpertProduct product, int64_t tokens) {
  using Args = ExpertMatvecArgs;
  const StreamPlan plan(scheme_of(id));
  const auto most_tokens = static_cast<int>(
      std::min(tokens_that_fit(launcher.gpu(), plan, product.weights.cols), tokens));
  const int warps = tune(product.last ? "T_DW" : "T_GW", Args::kMostWarps);
  product.token_pitch = plan.token_pitch(product.weights.cols);
  launcher.launch(
      kernels_of<SchemeKernels>(id).expert_matvec,
      {product.choices.among * ceil_div(product.weights.tile_count(), warps), warps * kWarp,
       Args::kHeaderBytes + most_tokens * product.token_pitch + warps * plan.ring_bytes()},
      {product, static_cast<int>(tokens * product.choices.per_token), most_tokens});
  launcher.detail("{}, {} tokens", scheme_of(id).name, most_tokens);
}

}  // namespace packdot::cuda
