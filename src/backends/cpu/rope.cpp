#include <cmath>

#include "backends/cpu/kernels.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN

namespace {

/// The turns of one token, which all its heads share.
class Turns {
 public:
  Turns(const QkNormRope& op, int64_t token)
      : pairs_(static_cast<int>(op.frequencies.cols)), pairing_(op.pairing) {
    const auto axis_pairs = static_cast<int>(pairs_ / op.positions.rows);
    for (int j = 0; j < pairs_; ++j) {
      const int axis = j / axis_pairs;
      const auto position = static_cast<float>(op.positions.row<int32_t>(axis)[token]);
      // The library reduces angles exactly, however large they are.
      const float angle = position * op.frequencies.row<float>(0)[j];
      cos_[j] = op.magnitude * std::cos(angle);
      sin_[j] = op.magnitude * std::sin(angle);
    }
  }

  void apply(Row heads, const Norm& norm) const {
    float head[kMaxHeadSize];
    const int size = 2 * pairs_;
    for (int64_t first = 0; first < heads.size; first += size) {
      normalize(heads.slice(first, size), norm, row_of(head, size));
      if (pairing_ == RopePairing::Adjacent) {
        for (int j = 0; j < pairs_; ++j) turn(j, head[2 * j], head[2 * j + 1]);
      } else {
        for (int j = 0; j < pairs_; ++j) turn(j, head[j], head[pairs_ + j]);
      }
      copy(row_of(head, size), heads.slice(first, size));
    }
  }

 private:
  HWY_INLINE void turn(int pair, float& a, float& b) const {
    const float turned = a * cos_[pair] - b * sin_[pair];
    b = a * sin_[pair] + b * cos_[pair];
    a = turned;
  }

  int pairs_;
  RopePairing pairing_;
  float cos_[kMaxHeadSize / 2];
  float sin_[kMaxHeadSize / 2];
};

}  // namespace

void run(const QkNormRope& op, Worker& worker) {
  for (const int64_t m : worker.share(op.q.rows)) {
    const Turns turns(op, m);
    turns.apply(row_of(op.q, m), op.q_norm);
    if (op.k) turns.apply(row_of(op.k, m), op.k_norm);
  }
}

PACKDOT_SIMD_END
