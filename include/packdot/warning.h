#pragma once

#include <functional>
#include <string_view>

#include "packdot/export.h"

namespace packdot {

/// Told, in one line, of what goes wrong without stopping the work. Throwing cancels the work.
using Warn = std::function<void(std::string_view message)>;

/// While it lives, `handler` gets the warnings of the calls on this thread. Without one, they go to
/// stderr.
class PACKDOT_API WarningScope {
 public:
  explicit WarningScope(Warn handler);
  WarningScope(const WarningScope&) = delete;
  WarningScope& operator=(const WarningScope&) = delete;
  ~WarningScope();

 private:
  Warn handler_;
  const Warn* outer_;
};

/// Passes a warning to this thread's scope.
PACKDOT_API void emit_warning(std::string_view message);

}  // namespace packdot
