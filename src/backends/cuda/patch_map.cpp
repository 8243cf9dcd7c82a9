#include "backends/cuda/patch_map.h"

#include <bit>
#include <cstring>
#include <random>

#include "backends/cuda/repack.h"
#include "backends/cuda/tile_rows.h"
#include "core/math.h"

namespace packdot::cuda {
namespace {

using PatchWords = std::vector<uint32_t>;

/// A matrix of one patch in both layouts.
class PatchPair {
  static constexpr int kRows = 2 * PatchShape::kHalfRows;

 public:
  PatchPair(Backend& host, Layout layout, int cols)
      : host_(host), layout_(layout), tiles_(measure_tiles(layout, kRows, cols)) {
    const WeightsShape shape = {layout, kRows, cols, false};
    // A Weights reads nothing until it is asked to, and only it knows its size.
    memory_.resize(1);
    memory_.resize(ceil_div(static_cast<int64_t>(adopt(shape)->nbytes()), 4));
    weights_ = adopt(shape);
    panels_ = weights_->panels().value();
  }

  PatchShape shape() const {
    return {tiles_.cols,
            panels_.rows,
            static_cast<int>(panels_.panel_bytes / 4),
            tiles_.groups_at / 4,
            (tiles_.supers_at - tiles_.groups_at) / 4,
            (tiles_.tile_bytes - tiles_.supers_at) / 4};
  }

  /// The device's words for these of the host.
  PatchWords repacked(const PatchWords& words) {
    const PatchShape patch = shape();
    for (ptrdiff_t panel = 0; panel < patch.panels(); ++panel) {
      std::memcpy(&memory_[panels_.offset_of(panel) / 4], &words[panel * patch.run_words],
                  panels_.panel_bytes);
    }
    PatchWords out(patch.words());
    const RowReader read = host_.read(*weights_);
    for (int n = 0; n < kRows; ++n) {
      UnpackedRow row(layout_, patch.cols);
      read(n, row);
      const ptrdiff_t in_half = n % PatchShape::kHalfRows;
      pack_row(layout_.scheme, tiles_, row,
               static_cast<int>(in_half % 8 * 2 + n / PatchShape::kHalfRows),
               reinterpret_cast<std::byte*>(&out[in_half / 8 * patch.tile_words()]));
    }
    return out;
  }

 private:
  std::unique_ptr<const Weights> adopt(const WeightsShape& shape) {
    return host_.adopt(shape, {memory_.data(), DType::U8, 1, 4 * std::ssize(memory_)});
  }

  Backend& host_;
  Layout layout_;
  TiledMatrix tiles_;
  PatchWords memory_;
  std::unique_ptr<const Weights> weights_;
  HostPanels panels_;
};

/// For each bit of the device's words, 1 plus the host's bit that it follows, or 0 for none. Each
/// pattern gives one binary digit of all those numbers.
std::vector<uint32_t> find_sources(PatchPair& pair, const PatchWords& flips) {
  const auto bits = 32U * pair.shape().host_words();
  std::vector<uint32_t> sources(32 * flips.size());
  for (uint32_t digit = 1; digit <= bits; digit *= 2) {
    PatchWords pattern(bits / 32);
    for (uint32_t bit = 0; bit < bits; ++bit)
      pattern[bit / 32] |= ((bit + 1) & digit ? 1U : 0U) << bit % 32;
    const PatchWords out = pair.repacked(pattern);
    for (size_t bit = 0; bit < sources.size(); ++bit)
      sources[bit] |= ((out[bit / 32] ^ flips[bit / 32]) >> bit % 32 & 1) * digit;
  }
  return sources;
}

std::vector<BitMove> moves_for(const std::vector<uint32_t>& sources) {
  const size_t words = sources.size() / 32;
  std::vector<BitMove> moves;
  for (size_t word = 0; word < words; ++word) {
    const uint32_t* own = &sources[32 * word];
    for (uint32_t to = 0, width = 1, row = 0; to < 32; to += std::exchange(width, 1)) {
      if (own[to] == 0) continue;
      const uint32_t from = own[to] - 1;
      while (std::max(to, from % 32) + width < 32 && own[to + width] == own[to] + width) ++width;
      moves.resize(std::max(moves.size(), ++row * words));
      moves[(row - 1) * words + word] = {from / 32, from % 32, to, width};
    }
  }
  return moves;
}

bool explains(const PatchMap& map, PatchPair& pair) {
  PatchWords given(map.shape.host_words());
  std::ranges::generate(given, std::mt19937());
  PatchWords made = map.flips;
  for (size_t i = 0; i < map.moves.size(); ++i) {
    const BitMove move = map.moves[i];
    if (move.word >= given.size()) return false;
    made[i % made.size()] ^= (given[move.word] >> move.from & ((uint64_t{1} << move.width) - 1))
                             << move.to;
  }
  return made == pair.repacked(given);
}

}  // namespace

std::optional<PatchMap> trace_patch(Backend& host, Layout layout) {
  constexpr int kMostCols = 1024;
  const int cols =
      scheme_of(layout.scheme).has_supers() ? kSuperGroup : std::max(kSlab, layout.group);
  if (cols > kMostCols) return std::nullopt;
  static_assert(2 * PatchShape::kHalfRows * kMostCols <= 1 << BitMove::kWordBits);
  PatchPair pair(host, layout, cols);
  // Panels are read in words, which fields of one row might not fill.
  const int panel_rows = pair.shape().panel_rows;
  if (panel_rows % 4 != 0 || PatchShape::kHalfRows % panel_rows != 0) return std::nullopt;
  PatchMap map = {pair.shape(), pair.repacked(PatchWords(pair.shape().host_words()))};
  map.moves = moves_for(find_sources(pair, map.flips));
  return explains(map, pair) ? std::optional(std::move(map)) : std::nullopt;
}

}  // namespace packdot::cuda
