#include "models/ngram_table.h"

#include <algorithm>

#include "core/parallel.h"
#include "families/tensor_table.h"

namespace packdot {

NgramTable::NgramTable(const Checkpoint& checkpoint, NgramSpec spec) : spec_(std::move(spec)) {
  const CheckpointTensor& table = *checkpoint.find(weight_name(TensorRole::LayerEmbeddings));
  parts_ = table.read_parts ? table.read_parts() : std::vector{table.read()};
  int64_t rows = 0;
  for (const PackedMatrix& part : parts_) ends_.push_back(rows += part.rows);
}

void NgramTable::look_up(std::span<const Token> sequence, std::span<float> out) const {
  // Rows that are not in memory yet are read from the disk, which takes several requests at once.
  constexpr int64_t kTokensAtOnce = 32;
  const int64_t width = spec_.width(), count = std::ssize(out) / width;
  parallel_for(count, kTokensAtOnce, 0, [&](int64_t i, int64_t end) {
    for (; i < end; ++i)
      look_up_last(sequence.first(sequence.size() - count + i + 1), out.subspan(i * width, width));
  });
}

void NgramTable::look_up_last(std::span<const Token> sequence, std::span<float> out) const {
  const auto term = [&](Token token, int back) {
    return static_cast<uint64_t>(token) * static_cast<uint64_t>(spec_.multipliers[back]);
  };
  uint64_t hash = term(sequence.back(), 0);
  bool ended = false;
  for (int back = 1, head = 0; back < spec_.longest; ++back) {
    ended = ended || back >= std::ssize(sequence) || sequence.rbegin()[back] == spec_.end_token;
    hash ^= term(ended ? spec_.end_token : sequence.rbegin()[back], back);
    for (int i = 0; i < spec_.heads_each; ++i, ++head) {
      const int64_t row = spec_.offsets[head] + static_cast<int64_t>(hash % spec_.sizes[head]);
      const auto part = std::ranges::upper_bound(ends_, row) - ends_.begin();
      dequantize_row(parts_[part], row - ends_[part] + parts_[part].rows,
                     out.subspan(static_cast<size_t>(head) * spec_.row_width, spec_.row_width));
    }
  }
}

}  // namespace packdot
