#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "core/check.h"
#include "packdot/ops.h"

namespace packdot {

/// Stands for an extent that may be anything.
inline constexpr int64_t kAny = -1;

/// What an op expects of one tensor.
struct Operand {
  std::string_view name;
  const Tensor* tensor = nullptr;
  int64_t rows = kAny;
  int64_t cols = kAny;
  std::optional<DType> type;  ///< if absent, any float type
  bool optional = false;
  /// An input that this output may replace. It must then be the very same view.
  const Tensor* in_place = nullptr;
};

/// Checks the operands of one call, and starts every message with the call's name.
class Operands {
 public:
  /// With `handles`, tensors can overlap only if their `memory` is the same.
  Operands(std::string_view call, bool handles) : call_(call), handles_(handles) {}

  /// For other operands of the same call.
  Operands afresh() const { return {call_, handles_}; }

  template <class... Args>
  void require(bool condition, fmt::format_string<Args...> format, Args&&... args) const {
    if (!condition) [[unlikely]] {
      fail("{}: {}", call_, fmt::format(format, std::forward<Args>(args)...));
    }
  }

  void reads(const Operand& operand);
  /// Also checks that the tensor is apart from all those given so far, so outputs come last.
  void writes(const Operand& operand);

  /// Reads an I32 vector.
  void indices(std::string_view name, const Tensor& tensor, int64_t count);

  /// Reads its weight, if it has one.
  void norm(std::string_view name, const Norm& norm, int64_t size);

  void epsilon(float eps) const;
  void activation(Activation activation) const;
  void whole_heads(std::string_view name, const Tensor& tensor, int64_t size) const;
  void whole_rows(std::string_view name, const Tensor& tensor, int64_t count) const;
  void contiguous(std::string_view name, const Tensor& tensor) const;
  /// For every row of a tensor.
  void aligned(std::string_view name, const Tensor& tensor, int bytes) const;

  std::string_view call() const { return call_; }

 private:
  void check_view(const Operand& operand) const;

  std::string_view call_;
  bool handles_;
  std::array<Operand, 20> seen_;
  size_t count_ = 0;
};

/// Whether two tensors are the same elements.
bool same_view(const Tensor& a, const Tensor& b);
/// Whether they share a byte, where memory is addressed by pointers.
bool overlap(const Tensor& a, const Tensor& b);

inline bool is_contiguous(const Tensor& tensor) {
  return tensor.rows <= 1 || tensor.stride == tensor.cols;
}

}  // namespace packdot
