#include "ops/operands.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace packdot {
namespace {

/// Kernels count rows and columns in 32 bits, and bytes in 64.
constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxElements = int64_t{1} << 56;

/// The bytes of a tensor: `rows` runs of `width`, one every `pitch`.
struct Footprint {
  explicit Footprint(const Tensor& tensor)
      : start(reinterpret_cast<uintptr_t>(tensor.memory) + tensor.offset),
        rows(tensor.rows),
        width(tensor.cols * size_of(tensor.type)),
        pitch(rows > 1 ? tensor.stride * size_of(tensor.type) : width) {}

  bool operator==(const Footprint&) const = default;

  bool empty() const { return rows == 0 || width == 0; }
  uint64_t end() const { return start + (rows - 1) * pitch + width; }

  bool meets(uint64_t first, uint64_t last) const {
    const uint64_t row = first < start + width ? 0 : (first - start - width) / pitch + 1;
    return row < rows && start + row * pitch < last;
  }

  uint64_t start, rows, width, pitch;
};

/// Exact, because column slices of one buffer interleave without sharing a byte.
bool overlap(const Footprint& a, const Footprint& b) {
  if (a.empty() || b.empty() || a.end() <= b.start || b.end() <= a.start) return false;
  if (a.rows > b.rows) return overlap(b, a);
  for (uint64_t row = 0; row < a.rows; ++row) {
    const uint64_t first = a.start + row * a.pitch;
    if (b.meets(first, first + a.width)) return true;
  }
  return false;
}

}  // namespace

bool same_view(const Tensor& a, const Tensor& b) {
  return a.type == b.type && Footprint(a) == Footprint(b);
}

bool overlap(const Tensor& a, const Tensor& b) { return overlap(Footprint(a), Footprint(b)); }

void Operands::check_view(const Operand& operand) const {
  const Tensor& tensor = *operand.tensor;
  const std::string_view name = operand.name;
  // Frameworks give a batch of no rows a null pointer.
  require(tensor || (tensor.rows == 0) != (tensor.cols == 0), "{} is missing", name);
  require(
      std::min(tensor.rows, tensor.cols) >= 0 && std::max(tensor.rows, tensor.cols) <= kMaxExtent,
      "{} is [{}, {}], but an extent must be 0 to {}", name, tensor.rows, tensor.cols, kMaxExtent);
  require(tensor.rows <= 1 ||
              (tensor.stride >= tensor.cols && tensor.stride <= kMaxElements / tensor.rows),
          "{} cannot have a stride of {} with {} columns", name, tensor.stride, tensor.cols);
  require(operand.type ? tensor.type == *operand.type : is_float(tensor.type),
          "{} must be {}, not {}", name, operand.type ? name_of(*operand.type) : "f32, f16 or bf16",
          name_of(tensor.type));
  require(tensor.offset >= 0, "{} has a negative offset, {}", name, tensor.offset);
  const uint64_t start = Footprint(tensor).start;
  require(start % size_of(tensor.type) == 0, "{} at {:#x} is not aligned to its {}-byte elements",
          name, start, size_of(tensor.type));
}

void Operands::reads(const Operand& operand) {
  const Tensor& tensor = *operand.tensor;
  if (operand.optional && !tensor) return;
  check_view(operand);
  const int64_t rows = operand.rows == kAny ? tensor.rows : operand.rows;
  const int64_t cols = operand.cols == kAny ? tensor.cols : operand.cols;
  require(tensor.rows == rows && tensor.cols == cols, "{} must be [{}, {}], not [{}, {}]",
          operand.name, rows, cols, tensor.rows, tensor.cols);
  seen_.at(count_++) = operand;
}

void Operands::writes(const Operand& operand) {
  const auto earlier = std::span(seen_).first(count_);
  reads(operand);
  if (!*operand.tensor) return;
  const Footprint written(*operand.tensor);
  for (const Operand& other : earlier) {
    if (handles_ && other.tensor->memory != operand.tensor->memory) continue;
    const bool replaces =
        other.tensor == operand.in_place && same_view(*other.tensor, *operand.tensor);
    require(replaces || !overlap(written, Footprint(*other.tensor)), "{} overlaps {}", operand.name,
            other.name);
  }
}

void Operands::indices(std::string_view name, const Tensor& tensor, int64_t count) {
  reads({name, &tensor, 1, count, DType::I32});
}

void Operands::norm(std::string_view name, const Norm& norm, int64_t size) {
  if (!norm.weight) return;
  reads({name, &norm.weight, 1, size});
  epsilon(norm.eps);
}

void Operands::epsilon(float eps) const {
  require(std::isfinite(eps) && eps >= 0, "eps must be finite and at least 0, not {}", eps);
}

void Operands::activation(Activation activation) const {
  require(activation <= Activation::Clamped, "unknown activation {}", static_cast<int>(activation));
}

void Operands::whole_heads(std::string_view name, const Tensor& tensor, int64_t size) const {
  require(size > 0 && tensor.cols > 0 && tensor.cols % size == 0,
          "{} has {} columns, which is not a positive multiple of {}", name, tensor.cols, size);
}

void Operands::whole_rows(std::string_view name, const Tensor& tensor, int64_t count) const {
  require(tensor.rows > 0 && tensor.rows % count == 0,
          "{} has {} rows, which is not a positive multiple of {}", name, tensor.rows, count);
}

void Operands::contiguous(std::string_view name, const Tensor& tensor) const {
  require(is_contiguous(tensor), "{} must be contiguous, but has {} columns and stride {}", name,
          tensor.cols, tensor.stride);
}

void Operands::aligned(std::string_view name, const Tensor& tensor, int bytes) const {
  const uint64_t start = Footprint(tensor).start;
  require(
      start % bytes == 0 && (tensor.rows <= 1 || tensor.stride * size_of(tensor.type) % bytes == 0),
      "{} at {:#x} with a stride of {} is not aligned to {} bytes", name, start, tensor.stride,
      bytes);
}

}  // namespace packdot
