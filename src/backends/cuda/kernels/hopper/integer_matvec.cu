// The product at 1 and 2 bits, where decoding weights to 16 bits would take longer than reading
// them.
//
// One mask leaves four codes as the bytes of an operand of the integer tensor cores. They stay at
// their place in the byte, so that most need no shift, and the scales make up for that.
//
// A block's weights are mostly in shared memory before the kernel before it ends, so its time is
// that of its instructions and barriers. Each warp therefore streams an equal, unbroken range of
// the block's units on its own, and the warps meet only twice.
//
//   | TMA: fill the ring | ..wait.. | stage tokens | unit | unit | ... | add up, epilogue, store |
//                                                  ^ barrier           ^ barrier
#include "backends/cuda/kernels/decode.cuh"
#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/hopper/integer_tokens.cuh"
#include "backends/cuda/kernels/hopper/ptx.cuh"
#include "backends/cuda/kernels/hopper/turn.cuh"

namespace packdot::cuda {
namespace {

template <SchemeId Id>
class IntegerMatvecBlock {
  using Decode = Decoder<Id>;
  using Plan = IntegerMatvecPlan;

  static constexpr int kWarps = Plan::kWarps;
  static constexpr int kBits = scheme_of(Id).bits;
  static constexpr int kGranule = scheme_of(Id).granule;
  static constexpr int kCols = Plan(Id).unit_cols;
  /// The upper row's codes are this much too large.
  static constexpr float kUpperGain = 1 << kBits;

  struct Header {
    Barrier filled[kWarps][Plan::kMostStages];
    alignas(16) float squares[Plan::kTokens][kWarps];
  };
  static_assert(sizeof(Header) <= Plan::kRingsAt);

  /// A unit's place in the block's tiles.
  struct Place {
    int tile;
    int col;

    PACKDOT_DEVICE void advance(int cols) {
      if ((col += kCols) == cols) col = 0, ++tile;
    }
  };

 public:
  PACKDOT_DEVICE IntegerMatvecBlock(const MatvecArgs& args, std::byte* shared)
      : args_(args),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared)),
        tokens_(args, shared + Plan::tokens_at(args.stages)) {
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
    if (lane() < args_.stages) header_.filled[warp_][lane()].init(1);
    publish_barriers();
    // Weights depend on no earlier kernel.
    Place requested = start;
    for (int stage = 0; stage < min(units, args_.stages); ++stage) request(requested, stage);
    if (const int col = 32 * (blockIdx.x * blockDim.x + threadIdx.x); args_.norm && col < cols())
      prefetch_to_l2(args_.norm + col);

    wait_for_operands(args_.turn);
#pragma unroll 1
    for (int m = 0; m < args_.tokens; ++m) {
      const float squares = tokens_.stage(m, warp_);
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
  PACKDOT_DEVICE int tile_units() const { return static_cast<unsigned>(cols()) / kCols; }
  PACKDOT_DEVICE std::byte* staged(int stage) const {
    return shared_ + Plan::kRingsAt + (stage * kWarps + warp_) * Plan::kUnitBytes;
  }
  /// Tiles and warps both go up along the units, so their sum is different for each part.
  PACKDOT_DEVICE float2& partial(int tile, int warp) const {
    return reinterpret_cast<float2*>(
        tokens_.end())[((tile + warp) * 8 + lane() / 4) * args_.tokens + own_token()];
  }

  PACKDOT_DEVICE void request(Place& place, int stage) const {
    const TiledMatrix& w = args_.weights;
    const int shift = Decode::group_shift(w);
    const std::byte* tile = w.tile(first_tile_ + place.tile);
    const int group_bytes = max(kCols >> shift, 1) * Decode::kGroupBytes;
    if (elect_one()) {
      Barrier& filled = header_.filled[warp_][stage];
      filled.arrive_expecting(Plan::kCodeBytes + group_bytes);
      stream_bytes(staged(stage), tile + place.col * (Plan::kCodeBytes / kCols), Plan::kCodeBytes,
                   filled);
      stream_bytes(staged(stage) + Plan::kCodeBytes,
                   tile + w.groups_at + (place.col >> shift) * Decode::kGroupBytes, group_bytes,
                   filled);
    }
    place.advance(cols());
  }

  /// At 1 bit, a slab has the layout of one of ldmatrix's four matrices.
  static PACKDOT_DEVICE void load_codes(typename Decode::Codes (&codes)[kCols / kSlab],
                                        const std::byte* unit) {
    uint32_t four[4];
#pragma unroll
    for (int i = 0; i < kCols / kSlab; ++i) {
      const std::byte* slab = unit + i * Decode::kSlabBytes;
      if constexpr (kBits == 1) {
        if (i % 4 == 0) load_matrices(four, slab + 16 * lane());
        codes[i] = {four[i % 4]};
      } else {
        codes[i] = Decode::load_codes(slab, lane(), nullptr);
      }
    }
  }

  /// The codes of 16 columns of a row, from this pair on, brought into the low half of each byte.
  static PACKDOT_DEVICE uint32_t operand(const typename Decode::Codes& codes, int pair) {
    constexpr Plane kPlane{kBits, 0};
    const int bit = kPlane.bit(pair, 0);
    return codes.words[kPlane.word(pair, 0)] >> bit / 4 * 4 & ((1 << kBits) - 1) * 0x01010101U
                                                                  << bit % 4;
  }

  /// `x` is this lane's row for ldmatrix, and `terms` are its token's.
  PACKDOT_DEVICE void multiply(float (&sums)[2], const std::byte* unit, const std::byte* x,
                               const GranuleTerms* terms) const {
    typename Decode::Codes codes[kCols / kSlab];
    load_codes(codes, unit);
#pragma unroll
    for (int start = 0; start < kCols; start += kGranule) {
      int32_t c[4] = {};
#pragma unroll
      for (int k = start; k < start + kGranule; k += kSlab) {
        uint32_t b[4];
        load_matrices(b, x + k);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          uint32_t a[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            a[i] = operand(codes[k / kSlab], 8 * step + i / 2 * 4 + i % 2);
          mma_u8_s8(c, a, b[2 * step], b[2 * step + 1]);
        }
      }
      const int own = start >> Decode::group_shift(args_.weights);
      const Affine group =
          Decode::load_group(unit + Plan::kCodeBytes + own * Decode::kGroupBytes, lane(), {});
      const auto [factor, offset] = terms[start / kGranule];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto of_codes = static_cast<float>(c[2 * row] + 256 * c[2 * row + 1]);
        const float of_levels = fmaf(of_codes, factor, row == 0 ? offset : offset * kUpperGain);
        sums[row] = fmaf(of_levels, group.scale[row], sums[row]);
      }
    }
  }

  PACKDOT_DEVICE void multiply_units(Place place, Place requested, int units) const {
    // Columns with no token of their own repeat the last one, and their sums are dropped.
    const int last = args_.tokens - 1;
    const std::byte* x = tokens_.bytes(min(lane() % 8 / 2, last), lane() % 2) + lane() / 8 * 16;
    const GranuleTerms* terms = tokens_.terms(min(own_token(), last));
    RingCursor at;
    while (units > 0) {
      const int tile = place.tile;
      float sums[2] = {};
#pragma unroll 1
      do {
        header_.filled[warp_][at.stage].wait(at.parity);
        multiply(sums, staged(at.stage), x + place.col,
                 terms + static_cast<unsigned>(place.col) / kGranule);
        if (units > args_.stages) {
          __syncwarp();
          request(requested, at.stage);
        }
        at.advance(args_.stages);
        place.advance(cols());
      } while (--units > 0 && place.col != 0);
      if (own_token() <= last) partial(tile, warp_) = {sums[0], sums[1] / kUpperGain};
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
  IntegerTokens<Id> tokens_;
  int warp_ = warp_index();
  int first_tile_;
  int tiles_;
  int share_;  ///< units for each warp
};

template <SchemeId Id>
__global__ void __launch_bounds__(IntegerMatvecPlan::kWarps* kWarp, 2)
    integer_matvec(const __grid_constant__ MatvecArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  IntegerMatvecBlock<Id>(args, held(shared)).run();
}

}  // namespace

Kernel<MatvecArgs> integer_matvec_kernel(SchemeId id) {
  return make_kernel<MatvecArgs>(
      id == SchemeId::Sign ? integer_matvec<SchemeId::Sign> : integer_matvec<SchemeId::Int2>,
      "integer_matvec");
}

}  // namespace packdot::cuda
