#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/math.h"

namespace packdot::flux {

/// How one side of the picture is cut into windows of equal length, in latent pixels.
class Cuts {
 public:
  /// The pixels from `first` to `end` are taken from the window at `start`.
  struct Piece {
    int start;
    int first;
    int end;
  };

  /// A piece keeps `reach` away from the edges of its window, but for those of the picture.
  Cuts(int length, int longest, int reach) : length_(length), window_(length), reach_(reach) {
    if (length <= longest) return;
    count_ = static_cast<int>(ceil_div(length - 2 * reach, longest - 2 * reach));
    window_ = static_cast<int>(ceil_div(length - 2 * reach, count_)) + 2 * reach;
  }

  int count() const { return count_; }
  int window() const { return window_; }

  Piece operator[](int i) const {
    const int step = window_ - 2 * reach_;
    return {std::min(i * step, length_ - window_), i == 0 ? 0 : i * step + reach_,
            i + 1 == count_ ? length_ : (i + 1) * step + reach_};
  }

  std::vector<int> places(const Piece& piece) const {
    std::vector<int> result(window_);
    std::iota(result.begin(), result.end(), piece.start);
    return result;
  }

  /// As many places as a window has, in runs that are spread evenly.
  std::vector<int> samples() const {
    const int runs = static_cast<int>(ceil_div(window_, kSampleSide));
    std::vector<int> result(window_);
    for (int i = 0; i < window_; ++i) {
      result[i] = i + (length_ - window_) * (2 * (i * runs / window_) + 1) / (2 * runs);
    }
    return result;
  }

 private:
  static constexpr int kSampleSide = 16;

  int length_;
  int window_;
  int reach_;
  int count_ = 1;
};

}  // namespace packdot::flux
