#pragma once

#include <functional>

#include "ops/linear_case.h"

namespace packdot {

struct RouteCase {
  int64_t tokens = 1;
  int64_t cols = 64;
  int experts = 8;
  int chosen = 2;
  Scoring scoring = Scoring::Softmax;
  bool normalize = true;
  bool norm = true;
  bool biases = false;
  bool shared = false;
  DType in = DType::F32;
  Placing placing = Placing::Packed;
  bool expert_scales = false;
};

void expect_route(const Device& device, const RouteCase& test);

struct ExpertsCase {
  RouteCase route;
  WeightKind gate;
  WeightKind up = gate;
  WeightKind down = gate;
  int64_t width = 32;   ///< this and route.cols grow to what the formats can hold
  int64_t outputs = 0;  ///< 0: as many as route.cols
  DType out = DType::F32;
  Residual residual = Residual::None;
  bool replaces_x = false;
  bool shared_apart = false;  ///< the matrices lack the route's shared expert
  /// The j-th expert of a token. If absent, the op has a route.
  std::function<int64_t(int64_t, int64_t)> listed;
  Activation activation = Activation::Silu;
  bool gate_up_bias = false;
  bool down_bias = false;
  bool own_norm = false;  ///< its weights are not those of the route's
};

void expect_experts(const Device& device, ExpertsCase test);

}  // namespace packdot
