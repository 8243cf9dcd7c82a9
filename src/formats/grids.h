// The codes behind the indices of a Grid. Each back end arranges them for its own lookup.
#pragma once

#include <span>

#include "formats/grid_points.h"
#include "formats/scheme.h"

namespace packdot {

constexpr std::span<const uint16_t> points_of(SchemeId id) {
  switch (id) {
    case SchemeId::Grid2Xxs: return kIq2XxsPoints;
    case SchemeId::Grid2Xs: return kIq2XsPoints;
    case SchemeId::Grid2S: return kIq2SPoints;
    case SchemeId::Grid3Xxs: return kIq3XxsPoints;
    case SchemeId::Grid3S: return kIq3SPoints;
    default: return kIq1Points;
  }
}

/// The code of weight `j` of a point. It lacks its top bit where each weight has a sign of its own.
constexpr uint32_t grid_code(SchemeId id, uint32_t index, int j) {
  const std::span<const uint16_t> points = points_of(id);
  const int width = 16 / scheme_of(id).grid.width;
  const uint32_t code = points[index % points.size()] >> (width * j) & ((1U << width) - 1);
  return index < points.size() ? code : code | 1U << (scheme_of(id).bits - 1);
}

}  // namespace packdot
