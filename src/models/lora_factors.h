#pragma once

#include <span>
#include <string>
#include <vector>

#include "models/adapter_set.h"
#include "packdot/device.h"

namespace packdot {

/// Where a row of a stacked matrix comes from, since blocks reorder and scale rows as they load.
struct RowOrigin {
  int32_t tensor;  ///< which of the stacked ones
  int32_t row;
  float gain = 1;
};

/// The constant operands of an AddLora.
struct LoraFactors {
  Buffer a;
  Buffer b;
  std::vector<int64_t> parts;

  /// They are absent if no adapter changes any of the `tensors`.
  static LoraFactors load(const AdapterSet& adapters, std::span<const std::string> tensors,
                          std::span<const RowOrigin> rows, int64_t cols, const Device& device);

  explicit operator bool() const { return static_cast<bool>(a.tensor()); }
  size_t nbytes() const;
};

}  // namespace packdot
