// The product for up to four tokens with the least latency. Each warp streams an equal, unbroken
// range of the block's units through a ring of its own, and the warps meet only twice.
//
//   | fill the ring, stage tokens | unit | unit | ... | add up, epilogue, store |
//                                 ^ barrier           ^ barrier
//
// `Units` multiplies, and `Copier` brings units to shared memory.
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/range_matvec.h"
#include "backends/cuda/kernels/turn.cuh"

namespace packdot::cuda {

template <class Units, class Copier>
class RangeMatvecBlock {
  using Plan = RangePlan;

  static constexpr int kWarps = Plan::kWarps;
  static constexpr int kCols = Units::plan().unit.cols;
  static constexpr int kUnitBytes = Units::plan().unit.bytes();

  struct Header {
    typename Copier::Shared copiers[kWarps];
    alignas(16) float squares[Plan::kTokens][kWarps];
  };
  static_assert(sizeof(Header) <= Plan::kRingsAt);

  /// A unit's place in the block's tiles.
  struct Place {
    int tile;
    int col;

    PACKDOT_DEVICE void advance(int cols) {
      if ((col += kCols) >= cols) col = 0, ++tile;
    }
  };

 public:
  PACKDOT_DEVICE RangeMatvecBlock(const MatvecArgs& args, std::byte* shared)
      : args_(args),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared)),
        tokens_(args, shared + Plan::kRingsAt + args.stages * kWarps * kUnitBytes) {
    const int all = args.weights.tile_count();
    first_tile_ = blockIdx.x * all / gridDim.x;
    tiles_ = (blockIdx.x + 1) * all / gridDim.x - first_tile_;
    share_ = (tiles_ * tile_units() + kWarps - 1) / kWarps;
  }

  PACKDOT_DEVICE void run() const {
    begin_turn(args_.turn);
    const int first = warp_ * share_;
    const int units = min(tiles_ * tile_units() - first, share_);
    const Place start = {first / tile_units(), first % tile_units() * kCols};
    copier().open();
    Place requested = start;
    bool filled = false;
    const auto fill_ring = [&] {
      if (filled) return;
      filled = true;
#pragma unroll 1
      for (int stage = 0; stage < args_.stages; ++stage) request(requested, stage, stage < units);
    };
    // Weights depend on no earlier kernel. But where there is none to wait for, they would only
    // hold up the tokens.
    if constexpr (Copier::kStartsEarly) {
      fill_ring();
      if (const int col = 32 * (blockIdx.x * blockDim.x + threadIdx.x); args_.norm && col < cols())
        prefetch_to_l2(args_.norm + col);
    }

    wait_for_operands(args_.turn);
#pragma unroll 1
    for (int m = 0; m < args_.tokens; ++m) {
      const float squares = tokens_.stage(m, warp_, fill_ring);
      if (lane() == 0) header_.squares[m][warp_] = squares;
    }
    __syncthreads();
    multiply_units(start, requested, units);
    write_tiles();
    if (blockIdx.x == 0) end_turn(args_.turn);
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  /// The four lanes that hold a pair of rows have a token each.
  static PACKDOT_DEVICE int own_token() { return lane() % 4; }
  PACKDOT_DEVICE int cols() const { return args_.weights.cols; }
  PACKDOT_DEVICE int tile_units() const {
    return static_cast<unsigned>(cols() + kCols - 1) / kCols;
  }
  PACKDOT_DEVICE std::byte* staged(int stage) const {
    return shared_ + Plan::kRingsAt + (stage * kWarps + warp_) * kUnitBytes;
  }
  /// Tiles and warps both go up along the units, so their sum is different for each part.
  PACKDOT_DEVICE float2& partial(int tile, int warp) const {
    return reinterpret_cast<float2*>(
        tokens_.end())[((tile + warp) * 8 + lane() / 4) * args_.tokens + own_token()];
  }

  PACKDOT_DEVICE Copier copier() const { return {args_, header_.copiers[warp_]}; }

  PACKDOT_DEVICE void request(Place& place, int stage, bool wanted) const {
    if (wanted) {
      __syncwarp();
      copier().request(staged(stage), args_.weights.tile(first_tile_ + place.tile), place.col,
                       stage);
      place.advance(cols());
    }
    copier().commit();
  }

  /// Comes when the warp's last unit is there, since it would otherwise delay that.
  PACKDOT_DEVICE void look_ahead() const {
    const auto& [first, pitch, bytes] = args_.ahead;
    const std::byte* own = first + (blockIdx.x * kWarps + warp_) * pitch;
#pragma unroll 1
    for (int at = lane() * Lookahead::kLine; at < bytes; at += kWarp * Lookahead::kLine)
      prefetch_to_l2(own + at);
  }

  PACKDOT_DEVICE void multiply_units(Place place, Place requested, int units) const {
    const Units product(args_, tokens_);
    if (!Copier::kStartsEarly && units <= 0) look_ahead();
    RingCursor at;
    while (units > 0) {
      const int tile = place.tile;
      float sums[2] = {};
#pragma unroll 1
      do {
        copier().await(at);
        if (!Copier::kStartsEarly && units == 1) look_ahead();
        product.multiply(sums, staged(at.stage), place.col);
        request(requested, at.stage, units > args_.stages);
        at.advance(args_.stages);
        place.advance(cols());
      } while (--units > 0 && place.col != 0);
      if (own_token() < args_.tokens) partial(tile, warp_) = {sums[0], sums[1] / Units::kUpperGain};
    }
  }

  PACKDOT_DEVICE void write_tiles() const {
    const Epilogue& e = args_.epilogue;
    const int m = own_token();
    // What the first tile needs is loaded before the sums are ready.
#pragma unroll 1
    for (int tile = warp_; tile == warp_ || tile < tiles_; tile += kWarps) {
      const int lower = (first_tile_ + tile) * 8 + lane() / 4;
      const bool writes = tile < tiles_ && m < args_.tokens && lower < args_.weights.half_rows();
      RowPair rows;
      float2 residual = {}, total = {};
      int first = 0, last = -1;
      float factor = 1.0F;
      if (writes) {
        rows = RowPair(e, args_.weights, lower);
        if (e.residual) residual = rows.residual(e, m, e.residual.type);
        if (e.token_scales) factor = e.token_scales[m];
        if (args_.norm) factor = inverse_rms(m);
        first = tile * tile_units() / share_, last = ((tile + 1) * tile_units() - 1) / share_;
      }
      if (tile == warp_) __syncthreads();
#pragma unroll 4
      for (int warp = first; warp <= last; ++warp) total += partial(tile, warp);
      if (writes) rows.store(e, m, total, factor, residual);
    }
  }

  PACKDOT_DEVICE float inverse_rms(int m) const {
    float squares = 0.0F;
    for (const float own : header_.squares[m]) squares += own;
    return rsqrtf(__fdividef(squares, static_cast<float>(cols())) + args_.eps);
  }

  const MatvecArgs& args_;
  std::byte* shared_;
  Header& header_;
  typename Units::Tokens tokens_;
  int warp_ = warp_index();
  int first_tile_;
  int tiles_;
  int share_;  ///< units for each warp
};

}  // namespace packdot::cuda
