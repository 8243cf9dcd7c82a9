#include "formats/kv/statistics.h"

#include <limits>

#include "formats/kv/decode.h"
#include "formats/kv/transforms.h"

namespace packdot::kv {
namespace {

/// Takes the values of a page in any order.
class Summary {
 public:
  explicit Summary(const PageLayout& layout)
      : tokens_(layout.tokens),
        parts_(sketch_rows(layout)),
        cols_(layout.head_size),
        rows_((Statistics::kSketch + parts_) * cols_) {
    std::fill_n(&at(Statistics::kMin, 0), cols_, std::numeric_limits<double>::infinity());
    std::fill_n(&at(Statistics::kMax, 0), cols_, -std::numeric_limits<double>::infinity());
    for (int part = 0; part < parts_; ++part) {
      part_of_.resize(split_start(tokens_, parts_, part + 1), part);
    }
  }

  void add(int token, int channel, double value) {
    at(Statistics::kMin, channel) = std::min(at(Statistics::kMin, channel), value);
    at(Statistics::kMax, channel) = std::max(at(Statistics::kMax, channel), value);
    at(Statistics::kSketch + part_of_[token], channel) += value;
  }

  std::vector<float> finish() {
    for (int part = 0; part < parts_; ++part) {
      const auto tokens = static_cast<double>(std::ranges::count(part_of_, part));
      for (int channel = 0; channel < cols_; ++channel) {
        double& sum = at(Statistics::kSketch + part, channel);
        at(Statistics::kMean, channel) += sum / tokens_;
        sum /= tokens;
      }
    }
    return {rows_.begin(), rows_.end()};
  }

 private:
  double& at(int row, int channel) { return rows_[row * cols_ + channel]; }

  int tokens_;
  int parts_;
  int cols_;
  std::vector<double> rows_;
  std::vector<int> part_of_;  ///< for each token
};

}  // namespace

std::vector<float> summarize(const PageLayout& layout, std::span<const float> values) {
  Summary summary(layout);
  auto value = values.begin();
  for (int token = 0; token < layout.tokens; ++token) {
    for (int channel = 0; channel < layout.head_size; ++channel) {
      summary.add(token, channel, *value++);
    }
  }
  return summary.finish();
}

std::vector<float> summarize(const PageView& page) {
  const PageLayout& layout = page.layout;
  const bool transposed = layout.format.per_channel;
  Summary summary(layout);
  std::vector<float> stored(layout.padded_cols());
  for (int row = 0; row < layout.rows; ++row) {
    decode_stored_row(page, row, stored);
    if (layout.format.mode == PageMode::Turbo3) rotate(stored, layout.format.group);
    for (int col = 0; col < layout.cols; ++col) {
      summary.add(transposed ? col : row, transposed ? row : col, stored[col]);
    }
  }
  return summary.finish();
}

}  // namespace packdot::kv
