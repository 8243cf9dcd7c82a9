// PageDecoder for the commonest pages, affine at 4 bits, in half the instructions. Beside running
// wgmmas a warp issues so few that they would otherwise bound a prompt's attention.
#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/hopper/ptx.cuh"
#include "backends/cuda/kernels/nibbles.cuh"
#include "backends/cuda/kernels/page_source.h"

namespace packdot::cuda {

/// The group of a page that NibbleDecoder takes, which is 32 or 64; or else 0.
constexpr int nibble_group(const PageSide& side) {
  const PageFormat& format = side.layout.format;
  const bool suits = side.reading.codes == PageCodes::Affine4 && !format.symmetric &&
                     format.order == PayloadOrder::GroupMajor && format.group <= 64;
  return suits ? format.group : 0;
}

/// Pages lie in shared memory. Loads come in batches, since the compiler cannot move them above a
/// store to the same memory.
template <int HeadSize, class Places, int Warps, int Group>
class NibbleDecoder {
  static constexpr int kTokens = kCodedPageTokens;

 public:
  static constexpr int kCodeBytes = kTokens * HeadSize / 2,
                       kCellBytes = kTokens * HeadSize / Group * 2;
  static constexpr int kBytes = kCodeBytes + 2 * kCellBytes;

  /// A lane takes 32 channels of two tokens at a time.
  static PACKDOT_DEVICE void from_tokens(const std::byte* page, std::byte* to) {
    Bound bound;
#pragma unroll 1
    for (int col = 32 * warp(); col < HeadSize; col += 32 * Warps) {
      const Cell<4> cells[] = {load<4, kTokens>(page, lane(), col),
                               load<4, kTokens>(page, lane() + kWarp, col)};
      const unsigned first = Places::offset(lane(), col);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Cell<4>& cell = cells[i % 2];
        const int octet = i / 2;
        const auto byte = [&](int j) {
          return cell.template pair<0, 4>(permute(cell.codes.v[octet], 0, j * 0x1111));
        };
        *reinterpret_cast<uint4*>(to + (first ^ 16 * octet) + i % 2 * kWarp * Places::kPitch) = {
            byte(0), byte(1), byte(2), byte(3)};
      }
      for (const Cell<4>& cell : cells) bound.add(cell);
    }
    if (bound.overflows()) saturate(to);
  }

  /// Lane 4g + t takes 16 tokens of channel g of every eight, and stmatrix transposes them. A mask
  /// pairs tokens that are four apart, and may, since each row is stored at an address of its own.
  /// The lane turns its codes by t places, so that the rows of a matrix fall in different banks.
  static PACKDOT_DEVICE void from_channels(const std::byte* page, std::byte* to) {
    const int from = lane() % 8 / 2, token = 16 * from + (lane() / 8 + from + lane() % 2 * 4) % 8;
    Bound bound;
#pragma unroll 1
    for (int start = 32 * warp(); start < HeadSize; start += 32 * Warps) {
      Cell<2> cells[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        cells[i] = load<2, HeadSize>(page, start + lane() / 4 + 8 * i, lane() % 4 * 16);
      const unsigned first = Places::offset(token, start);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Cell<2>& cell = cells[i / 2];
        const uint32_t word = cell.codes.v[i % 2];
        const uint32_t low = __funnelshift_r(word, word, lane() % 4 * 4), high = low >> 8;
        store_matrices_transposed(to + (first ^ i / 2 * 16) + i % 2 * 8 * Places::kPitch,
                                  {cell.template pair<0, 0>(low), cell.template pair<4, 4>(low),
                                   cell.template pair<0, 0>(high), cell.template pair<4, 4>(high)});
      }
      for (const Cell<2>& cell : cells) bound.add(cell);
    }
    if (bound.overflows()) saturate(to);
  }

 private:
  static PACKDOT_DEVICE unsigned lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE unsigned warp() { return threadIdx.x / kWarp % Warps; }

  /// Some codes of one group of a row.
  template <int Count>
  struct Cell {
    Words<Count> codes;
    uint32_t scale;
    uint32_t bias;

    template <int Low, int High>
    PACKDOT_DEVICE uint32_t pair(uint32_t word) const {
      return fma_f16x2(nibble_pair<Low, High>(word), broadcast_half(scale, 0),
                       broadcast_half(bias, 0));
    }
  };

  /// At the top of f16's range, a code may round to infinity. Looking for that costs less than a
  /// clamp of every pair.
  struct Bound {
    uint32_t sum = 0;  ///< of the top codes times zero, so NaN unless all are finite

    template <int Count>
    PACKDOT_DEVICE void add(const Cell<Count>& cell) {
      constexpr uint32_t kFifteen = 0x4B80;
      sum = fma_f16x2(fma_f16x2(cell.scale, kFifteen, cell.bias), 0, sum);
    }
    PACKDOT_DEVICE bool overflows() const {
      return __any_sync(kAllLanes, (sum & ~kNegativeF16x2) != 0);
    }
  };

  /// From a stored matrix of this many rows.
  template <int Count, int Rows>
  static PACKDOT_DEVICE Cell<Count> load(const std::byte* page, unsigned row, unsigned col) {
    constexpr int kGroups = kTokens * HeadSize / Rows / Group;
    const std::byte* codes =
        page + (col / Group * Rows * Group + col % Group) / 2 + row * (Group / 2);
    const auto* cell =
        reinterpret_cast<const uint16_t*>(page + kCodeBytes) + col / Group + row * kGroups;
    return {*reinterpret_cast<const Words<Count>*>(codes), cell[0], cell[kCellBytes / 2]};
  }

  /// The channels that this warp has written.
  static PACKDOT_DEVICE void saturate(std::byte* to) {
    constexpr uint32_t kLargest = 0x7BFF7BFF;
    __syncwarp();
#pragma unroll 1
    for (int i = lane(); i < kTokens * HeadSize / 2 / Warps; i += kWarp) {
      const int col = (i / (16 * kTokens) * Warps + warp()) * 32 + i % 16 * 2;
      auto& pair = *reinterpret_cast<uint32_t*>(to + Places::offset(i / 16 % kTokens, col));
      pair = clamp_f16x2(pair, kLargest);
    }
  }
};

}  // namespace packdot::cuda
