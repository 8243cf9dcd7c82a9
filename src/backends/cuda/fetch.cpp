#include "backends/cuda/fetch.h"

#include "backends/cuda/patch_map.h"
#include "backends/cuda/repack.h"
#include "backends/cuda/route.h"

namespace packdot::cuda {
namespace {

/// The address at which the device reads some host memory, for as long as the result lives. Null if
/// the system pins no more.
std::shared_ptr<const std::byte> pin(const Gpu& gpu, void* memory, size_t bytes) {
  const DeviceScope scope(gpu.index());
  if (cudaHostRegister(memory, bytes, cudaHostRegisterMapped) != cudaSuccess) {
    cudaGetLastError();
    return nullptr;
  }
  const std::shared_ptr<void> pinned(memory, [index = gpu.index()](void* own) {
    finish_work(index);
    cudaHostUnregister(own);
  });
  void* there = nullptr;
  check_cuda(cudaHostGetDevicePointer(&there, memory, 0), "pinning memory");
  return {pinned, static_cast<const std::byte*>(there)};
}

void fetch_matrix(Launcher& launcher, const Matrix& matrix, const Choices& choices = {},
                  int64_t tokens = 0) {
  for (const MatrixSegment& segment : matrix.data().segments) {
    const FetchArgs* prepared = tiled_weights(segment).fetch();
    if (prepared == nullptr) return;
    FetchArgs args = *prepared;
    args.choices = choices;
    args.tokens = static_cast<int>(tokens);
    const int64_t pairs = segment.rows / kTileRows / PatchShape::kTiles;
    launcher.launch(fetch_kernel(),
                    {pairs * args.row_blocks(), FetchArgs::kThreads,
                     4 * args.block_patches * args.patch.host_words()},
                    args);
    launcher.finish_kernels();  // products ask for their weights before they wait
  }
}

}  // namespace

struct Fetcher::Map {
  FetchArgs args;
  std::shared_ptr<void> memory;
};

std::shared_ptr<const Fetcher::Map> Fetcher::map_for(Backend& host, Layout layout, int panel_rows) {
  const auto [found, added] = maps_.try_emplace({layout.scheme, layout.group, panel_rows});
  if (!added) return found->second;
  const std::optional<PatchMap> traced = trace_patch(host, layout);
  if (!traced) return nullptr;
  const auto flips = std::as_bytes(std::span(traced->flips));
  const auto moves = std::as_bytes(std::span(traced->moves));
  const std::shared_ptr<void> memory = gpu_.allocate_tightly(flips.size() + moves.size());
  auto* there = static_cast<std::byte*>(memory.get());
  gpu_.upload(there, flips);
  gpu_.upload(there + flips.size(), moves);
  gpu_.synchronize();
  constexpr int kStagedWords = 8 * 1024;
  const FetchArgs args = {.patch = traced->shape,
                          .flips = reinterpret_cast<const uint32_t*>(there),
                          .moves = reinterpret_cast<const BitMove*>(there + flips.size()),
                          .most_moves = static_cast<int>(moves.size() / flips.size()),
                          .block_patches = std::clamp(kStagedWords / traced->shape.host_words(), 1,
                                                      FetchArgs::kMostPatches)};
  return found->second = std::make_shared<Map>(Map{args, memory});
}

std::unique_ptr<const Weights> Fetcher::stream(const HostWeights& weights, std::byte* room) {
  const auto& [host, own, shape] = weights;
  const std::optional<HostPanels> panels = own.panels();
  if (!panels || shape.rows / shape.experts % (int64_t{2} * PatchShape::kHalfRows) != 0)
    return nullptr;
  const std::shared_ptr<const Map> map = map_for(host, shape.layout, panels->rows);
  if (!map || shape.cols % map->args.patch.cols != 0) return nullptr;
  const std::shared_ptr<const std::byte> pinned = pin(gpu_, own.memory(), own.nbytes());
  if (!pinned) return nullptr;

  auto streamed = std::make_unique<TiledWeights>(gpu_, shape, room);
  struct Source {
    FetchArgs args;
    std::shared_ptr<const Map> map;
    std::shared_ptr<const std::byte> pinned;
  };
  const auto source = std::make_shared<Source>(Source{map->args, map, pinned});
  FetchArgs& args = source->args;
  args.panels = pinned.get();
  args.panel_bytes = panels->panel_bytes;
  args.odd_panels_at = panels->odd_panels_at;
  if (shape.has_row_scales)
    args.row_scales = reinterpret_cast<const float*>(pinned.get() + panels->row_scales_at);
  args.weights = streamed->matrix();
  streamed->set_fetch({source, &args});
  return streamed;
}

bool is_fetched(const Matrix& matrix) {
  return tiled_weights(matrix.data().segments.front()).fetch() != nullptr;
}

void fetch_weights(Launcher& launcher, const Op& op) {
  if (const auto* linear = std::get_if<Linear>(&op)) fetch_matrix(launcher, linear->weights);
  if (const auto* experts = std::get_if<Experts>(&op)) {
    // With a route of its own, it has yet to choose.
    const int64_t tokens = experts->route ? 0 : experts->x.rows;
    for (const Matrix* matrix : {&experts->gate_up, &experts->down})
      fetch_matrix(launcher, *matrix, choices_of(*experts, matrix->experts()), tokens);
  }
}

}  // namespace packdot::cuda
