// Operands for the ops that work row by row.
#pragma once

#include <fmt/format.h>

#include "ops/harness.h"

namespace packdot {

/// The relative error allowed in f32 work that involves a sum, exp, sin or cos.
inline constexpr double kF32Work = 0x1p-19;

struct RowShape {
  int64_t rows, cols;
  DType in, out;
  Placing placing;

  std::string text() const {
    return fmt::format("{} x {}, {} to {}, placing {}", rows, cols, name_of(in), name_of(out),
                       static_cast<int>(placing));
  }
};

inline constexpr RowShape kRowShapes[] = {{1, 1, DType::F32, DType::F32, Placing::Packed},
                                          {1, 4096, DType::F32, DType::BF16, Placing::Packed},
                                          {2, 12289, DType::BF16, DType::F32, Placing::Strided},
                                          {3, 7, DType::F16, DType::F16, Placing::Misaligned},
                                          {5, 344, DType::F32, DType::F32, Placing::Packed},
                                          {9, 576, DType::F32, DType::F16, Placing::Strided},
                                          {33, 130, DType::BF16, DType::BF16, Placing::Misaligned},
                                          {65, 1030, DType::F16, DType::BF16, Placing::Packed},
                                          {300, 96, DType::F32, DType::F32, Placing::Misaligned}};

}  // namespace packdot
