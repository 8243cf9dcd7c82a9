#include "models/lora_factors.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/extent.h"
#include "core/math.h"
#include "models/tensor_index.h"

namespace packdot {
namespace {

/// The runs of rows from one tensor. Those of a tensor that nothing changes join a neighbour, since
/// their rows of b are zero.
struct LoraParts {
  LoraParts(std::span<const RowOrigin> rows, std::span<const int64_t> ranks) {
    int64_t count = 0;
    for (const RowOrigin& row : rows) {
      if (ranks[row.tensor] > 0 && (tensors.empty() || tensors.back() != row.tensor)) {
        if (!tensors.empty()) sizes.push_back(std::exchange(count, 0));
        tensors.push_back(row.tensor);
      }
      ++count;
    }
    sizes.push_back(count);
  }

  std::vector<int32_t> tensors;
  std::vector<int64_t> sizes;
};

void upload_as(const Device& device, const Tensor& to, std::span<const float> values) {
  const Format format = to.type == DType::F32 ? Format::F32 : Format::BF16;
  device.upload(to, quantize(values, to.rows, to.cols, format).data);
}

}  // namespace

LoraFactors LoraFactors::load(const AdapterSet& adapters, std::span<const std::string> tensors,
                              std::span<const RowOrigin> rows, int64_t cols, const Device& device) {
  std::vector<int64_t> ranks(tensors.size());
  std::ranges::transform(tensors, ranks.begin(), std::bind_front(&AdapterSet::rank_of, &adapters));
  const int64_t rank = round_up(std::ranges::max(ranks), AddLora::kRankStep);
  if (rank == 0) return {};
  const LoraParts parts(rows, ranks);
  const int64_t a_rows = std::ssize(parts.sizes) * rank, b_rows = std::ssize(rows);
  const DType type = device.kind() == DeviceKind::Host ? DType::F32 : DType::BF16;
  const LoraFactors factors = {device.allocate(type, adapters.size() * a_rows, cols),
                               device.allocate(type, adapters.size() * b_rows, rank), parts.sizes};
  for (int index = 0; index < adapters.size(); ++index) {
    std::vector<float> a(a_rows * cols), b(b_rows * rank);
    for (int32_t tensor = 0; tensor < std::ssize(tensors); ++tensor) {
      int64_t taken = 0;
      for (const LowRankUpdate* update : adapters.updates_of(index, tensors[tensor])) {
        const std::vector<float> own_a = finite_floats(update->a), own_b = finite_floats(update->b);
        for (int64_t part = 0; part < std::ssize(parts.tensors); ++part) {
          if (parts.tensors[part] == tensor)
            std::ranges::copy(own_a, &a[(part * rank + taken) * cols]);
        }
        for (int64_t i = 0; i < b_rows; ++i) {
          const int64_t row = rows[i].row - update->first_row;
          if (rows[i].tensor != tensor || row < 0 || row >= update->b.shape[0]) continue;
          for (int64_t r = 0; r < update->rank(); ++r)
            b[i * rank + taken + r] =
                rows[i].gain * update->scale * own_b[row * update->rank() + r];
        }
        taken += update->rank();
      }
    }
    upload_as(device, factors.a.tensor().slice_rows(index * a_rows, a_rows), a);
    upload_as(device, factors.b.tensor().slice_rows(index * b_rows, b_rows), b);
  }
  return factors;
}

size_t LoraFactors::nbytes() const { return *this ? extent_of(a) + extent_of(b) : 0; }

}  // namespace packdot
