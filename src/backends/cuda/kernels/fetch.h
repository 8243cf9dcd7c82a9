// Brings weights from the CPU back end's layout in pinned memory to this one's.
#pragma once

#include "backends/cuda/kernels/route.h"

namespace packdot::cuda {

/// Some neighbouring bits of a word of the host's patch, and their place in a word of the device's.
struct BitMove {
  static constexpr int kWordBits = 16;

  uint32_t word : kWordBits;
  uint32_t from : 5;
  uint32_t to : 5;
  uint32_t width : 6;  ///< 0 past a word's last move
};

/// A *patch* is some columns of two neighbouring tiles, which are whole panels on the host too.
/// There it is a run of words in each panel, and here the three runs of each tile.
struct PatchShape {
  static constexpr int kTiles = 2;
  static constexpr int kHalfRows = kTiles * kTileRows / 2;

  int cols;
  int panel_rows;
  int run_words;   ///< in a panel
  int code_words;  ///< these three of a tile
  int group_words;
  int super_words;

  constexpr int panels() const { return 2 * kHalfRows / panel_rows; }
  constexpr int host_words() const { return panels() * run_words; }
  constexpr int tile_words() const { return code_words + group_words + super_words; }
  constexpr int words() const { return kTiles * tile_words(); }
};

/// A block takes some patches of one pair of tiles.
struct FetchArgs {
  static constexpr int kThreads = 256;
  static constexpr int kMostPatches = 4;

  PatchShape patch;
  /// For each word of a patch: the bits to flip, and then `most_moves` rows of moves.
  const uint32_t* flips;
  const BitMove* moves;
  int most_moves;

  /// As HostPanels.
  const std::byte* panels;
  int64_t panel_bytes;
  int64_t odd_panels_at;
  const float* row_scales;

  TiledMatrix weights;
  int block_patches;
  Choices choices;  ///< if there are any, other experts are left out
  int tokens;

  constexpr int row_blocks() const {
    return (weights.cols / patch.cols + block_patches - 1) / block_patches;
  }
};

Kernel<FetchArgs> fetch_kernel();

}  // namespace packdot::cuda
