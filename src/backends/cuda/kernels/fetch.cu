// The bus is tens of times slower than a multiprocessor's share of the work, so this only has to
// read in whole lines, and can afford to look every move up.
#include "backends/cuda/kernels/fetch.h"
#include "backends/cuda/kernels/ptx.cuh"

namespace packdot::cuda {
namespace {

class FetchBlock {
  static constexpr int kThreads = FetchArgs::kThreads;
  static constexpr int kMostPatches = FetchArgs::kMostPatches;

 public:
  PACKDOT_DEVICE FetchBlock(const FetchArgs& args, uint32_t* shared)
      : args_(args), patch_(args.patch), shared_(shared) {
    const int pairs = args.weights.tile_count() / PatchShape::kTiles;
    first_patch_ = blockIdx.x % args.row_blocks() * args.block_patches;
    patches_ = min(args.weights.cols / patch_.cols - first_patch_, args.block_patches);
    pair_ = blockIdx.x / args.row_blocks() % pairs;
    expert_ = blockIdx.x / args.row_blocks() / pairs;
  }

  PACKDOT_DEVICE void run() const {
    // An earlier product may still be reading the room. Later ones do not start early.
    wait_for_previous_kernel();
    if (!is_chosen()) return;
    read_panels();
    if (args_.row_scales && first_patch_ == 0 && threadIdx.x < 2 * PatchShape::kHalfRows) {
      const int64_t row = row_of(threadIdx.x);
      const_cast<float*>(args_.weights.row_scales)[row] = args_.row_scales[row];
    }
    wait_for_copies<0>();
    __syncthreads();
    for (int word = threadIdx.x; word < patch_.words(); word += kThreads) write_word(word);
  }

 private:
  PACKDOT_DEVICE bool is_chosen() const {
    const Choices& choices = args_.choices;
    for (int first = 0; first < args_.tokens; first += kThreads) {
      bool found = false;
      if (const int token = first + threadIdx.x; token < args_.tokens) {
        const auto* own = reinterpret_cast<const int32_t*>(choices.experts.row(token));
        for (int i = 0; i < choices.per_token; ++i) found |= own[i] == expert_;
      }
      if (__syncthreads_or(found)) return true;
    }
    return args_.tokens == 0;
  }

  /// Among the rows of all experts.
  PACKDOT_DEVICE int64_t row_of(int in_patch) const {
    constexpr int kHalf = PatchShape::kHalfRows;
    const TiledMatrix& w = args_.weights;
    return int64_t{expert_} * w.rows + in_patch / kHalf * w.half_rows() + pair_ * kHalf +
           in_patch % kHalf;
  }

  PACKDOT_DEVICE void read_panels() const {
    for (int panel = 0; panel < patch_.panels(); ++panel) {
      const int64_t index = row_of(panel * patch_.panel_rows) / patch_.panel_rows;
      const auto* from =
          reinterpret_cast<const uint32_t*>(args_.panels + index % 2 * args_.odd_panels_at +
                                            index / 2 * args_.panel_bytes) +
          first_patch_ * patch_.run_words;
      for (int i = threadIdx.x; i < patches_ * patch_.run_words; i += kThreads) {
        copy_word_async(shared_ + i / patch_.run_words * patch_.host_words() +
                            panel * patch_.run_words + i % patch_.run_words,
                        from + i);
      }
    }
    commit_copies();
  }

  /// Of each of the block's patches.
  PACKDOT_DEVICE void write_word(int word) const {
    uint32_t values[kMostPatches] = {};
    for (int i = 0; i < args_.most_moves; ++i) {
      const BitMove move = args_.moves[i * patch_.words() + word];
      if (move.width == 0) break;
      const uint32_t mask = ~0U >> (32 - move.width);
#pragma unroll
      for (int p = 0; p < kMostPatches && p < patches_; ++p)
        values[p] |= (shared_[p * patch_.host_words() + move.word] >> move.from & mask) << move.to;
    }

    const TiledMatrix& w = args_.weights;
    int at = word % patch_.tile_words(), run_at = 0, run_words = patch_.code_words;
    if (at >= patch_.code_words + patch_.group_words) {
      at -= patch_.code_words + patch_.group_words, run_at = w.supers_at,
                                                    run_words = patch_.super_words;
    } else if (at >= patch_.code_words) {
      at -= patch_.code_words, run_at = w.groups_at, run_words = patch_.group_words;
    }
    const std::byte* tile =
        w.expert(expert_).tile(pair_ * PatchShape::kTiles + word / patch_.tile_words());
    auto* to = reinterpret_cast<uint32_t*>(const_cast<std::byte*>(tile + run_at)) + at;
#pragma unroll
    for (int p = 0; p < kMostPatches && p < patches_; ++p)
      to[(first_patch_ + p) * run_words] = values[p] ^ args_.flips[word];
  }

  const FetchArgs& args_;
  const PatchShape& patch_;
  uint32_t* shared_;
  int first_patch_;
  int patches_;
  int pair_;
  int expert_;
};

__global__ void __launch_bounds__(FetchArgs::kThreads)
    fetch(const __grid_constant__ FetchArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  FetchBlock(args, reinterpret_cast<uint32_t*>(shared)).run();
}

}  // namespace

Kernel<FetchArgs> fetch_kernel() { return make_kernel<FetchArgs>(fetch, "fetch"); }

}  // namespace packdot::cuda
