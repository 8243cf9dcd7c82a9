#pragma once

#include "backends/cuda/kernels/decode.cuh"

namespace packdot::cuda {

/// Starts to copy `bytes` (at most `Most`) with a team of threads; those from `valid` on are zeros.
template <int Most, int Team>
PACKDOT_DEVICE void copy_run(std::byte* to, const std::byte* from, int member, int valid,
                             int bytes = Most) {
#pragma unroll
  for (int first = 0; first < Most; first += 16 * Team) {
    const int at = first + 16 * member;
    if (at < bytes) copy_async(to + at, from + at, at < valid);
  }
}

/// Starts to copy `Cols` columns of a tile from `col` on, as a StagedTile with zeros past the end.
template <SchemeId Id, int Cols, int Team>
PACKDOT_DEVICE void request_tile(std::byte* to, const TiledMatrix& w, const std::byte* tile,
                                 int col, int member) {
  using Decode = Decoder<Id>;
  constexpr StagedTile kStaged(scheme_of(Id), Cols);
  const int codes = col / kSlab * Decode::kSlabBytes;
  copy_run<kStaged.code_bytes, Team>(to, tile + codes, member, w.groups_at - codes);
  const int shift = Decode::group_shift(w);
  const int groups = w.groups_at + (col >> shift) * Decode::kGroupBytes;
  copy_run<kStaged.group_bytes, Team>(to + kStaged.code_bytes, tile + groups, member,
                                      w.supers_at - groups,
                                      max(Cols >> shift, 1) * Decode::kGroupBytes);
  const int supers = w.supers_at + col / kSuperGroup * Decode::kSuperGroupBytes;
  copy_run<kStaged.super_bytes, Team>(to + kStaged.supers_at(), tile + supers, member,
                                      w.tile_bytes - supers);
}

/// Walks along `Cols` columns of a tile in shared memory, and yields a warp's operands for the
/// tensor cores. The part lies inside one super-group. Each `k` counts from its start, follows the
/// one before, and must be a constant once loops are unrolled.
template <SchemeId Id, int Cols, LaneOrder Order = LaneOrder::Mma>
class TileReader {
  using Decode = Decoder<Id, Order>;
  static constexpr int kGranule = Decode::kGranule;
  /// Four lanes hold the same rows, so they can each decode the scales of another granule. For just
  /// two plain scales, the shuffles would cost more than they save.
  static constexpr bool kShares = Decode::kGroupBytes > 0 &&
                                  (Cols >= 4 * kGranule || Decode::kSuperGroupBytes > 0);
  static constexpr int kShared = kShares ? std::min(Cols / kGranule, 4) : 1;

 public:
  TileReader() = default;

  /// The part starts `col` columns into the three staged runs.
  PACKDOT_DEVICE TileReader(const std::byte* codes, const std::byte* groups,
                            const std::byte* supers, const TiledMatrix& matrix, unsigned col = 0,
                            const std::byte* grid = global_grid<Id>())
      : shift_(Decode::group_shift(matrix)),
        grid_(grid),
        slabs_(codes + col / kSlab * Decode::kSlabBytes),
        groups_(groups + (col >> shift_) * Decode::kGroupBytes),
        supers_(supers + col / kSuperGroup * Decode::kSuperGroupBytes) {}

  /// 16 columns, decoded.
  PACKDOT_DEVICE void read(uint32_t (&a)[4], int k) {
    if (k == 0) super_ = Decode::load_super_group(supers_, lane());
    load_slab(k);
    if (k % (kShared * kGranule) == 0) {
      const int own = (k + lane() % kShared * kGranule) >> shift_;
      own_ = Decode::round(Decode::load_group(groups_ + own * Decode::kGroupBytes, lane(), super_));
    }
    if constexpr (Order == LaneOrder::Points) {
      // A lane's point lies in one group for both steps of 32 columns.
      if (k % 32 == 0) group_ = Decode::share(own_, (k + lane() % 4 * 8) / kGranule % kShared);
    } else if (k % kGranule == 0) {
      group_ = kShared == 1 ? own_ : Decode::share(own_, k / kGranule % kShared);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = Decode::operand(codes_, k % kSlab / 4 + i, group_);
  }

  /// Adds the product of all the columns with eight tokens to two independent chains of sums. `x`
  /// is this lane's row for ldmatrix.
  PACKDOT_DEVICE void multiply(float (&chains)[2][4], const std::byte* x) {
    constexpr auto mma = Decode::kUsesF16 ? mma_f16 : mma_bf16;
#pragma unroll
    for (int k = 0; k < Cols; k += 32) {
      uint32_t a[4], b[4];
      load_matrices(b, x + 2 * k);
      read(a, k);
      mma(chains[0], a, b[0], b[1]);
      read(a, k + 16);
      mma(chains[1], a, b[2], b[3]);
    }
  }

  /// 32 columns of 8-bit codes as they are, in the order of Operand::Bytes.
  PACKDOT_DEVICE void read_bytes(uint32_t (&a)[4], int k) {
    load_slab(k);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* words = codes_.words + k % kSlab / 8 + i / 2 * 2;
      a[i] = __byte_perm(words[0], words[1], i % 2 == 0 ? 0x6240 : 0x7351);
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  PACKDOT_DEVICE void load_slab(int k) {
    // 16-bit codes are the operand itself. Loaded ahead, they would land in registers that a
    // running wgmma still reads, and the compiler does not guard against that.
    constexpr bool kEachStep = scheme_of(Id).bits == 16;
    if (k % kSlab != 0 && !kEachStep) return;
    codes_ = Decode::load_codes(slabs_ + k / kSlab * Decode::kSlabBytes, lane(), grid_);
  }

  int shift_;
  const std::byte* grid_;
  const std::byte* slabs_;
  const std::byte* groups_;
  const std::byte* supers_;
  typename Decode::Codes codes_;
  Affine super_;
  RoundedAffine own_;
  RoundedAffine group_;
};

}  // namespace packdot::cuda
