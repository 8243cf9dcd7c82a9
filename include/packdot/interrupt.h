#pragma once

#include <functional>

#include "packdot/export.h"

namespace packdot {

/// While it lives, long calls on this thread call `poll` between pieces of their work: quantising,
/// loading, and the passes of a model. Throwing from it cancels the call, as a refusal would. It
/// is called often, so it should be quick.
class PACKDOT_API InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> poll);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  std::function<void()> poll_;
  const std::function<void()>* outer_;
};

/// Calls the `poll` of this thread's scope, if it has one, as a caller's own long work may.
PACKDOT_API void poll_interrupt();

}  // namespace packdot
