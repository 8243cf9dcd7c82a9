#pragma once

#include <chrono>
#include <cstdint>

#include "packdot/kv_attention.h"

namespace packdot::kv {

/// Counts one batch of a stage, which lasts as long as this does.
class StageScope {
 public:
  StageScope(KvTrace& trace, KvTrace::Stage KvTrace::*stage, int64_t pages);
  StageScope(const StageScope&) = delete;
  StageScope& operator=(const StageScope&) = delete;
  ~StageScope();

 private:
  using Clock = std::chrono::steady_clock;

  KvTrace::Stage& stage_;
  bool timed_;
  Clock::time_point start_;
};

}  // namespace packdot::kv
