#include "packdot/warning.h"

#include <fmt/format.h>

#include <cstdio>
#include <utility>

namespace packdot {
namespace {

thread_local const Warn* current_handler = nullptr;

}  // namespace

WarningScope::WarningScope(Warn handler)
    : handler_(std::move(handler)), outer_(std::exchange(current_handler, &handler_)) {}

WarningScope::~WarningScope() { current_handler = outer_; }

void emit_warning(std::string_view message) {
  if (current_handler == nullptr) {
    std::fputs(fmt::format("packdot: warning: {}\n", message).c_str(), stderr);
  } else if (*current_handler) {
    (*current_handler)(message);
  }
}

}  // namespace packdot
