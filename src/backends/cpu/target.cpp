#include "backends/cpu/target.h"

#include <variant>

#include "backends/cpu/kernels.h"
#include "ops/op.h"

// Nothing here computes, so nothing here needs the target's instructions.
namespace packdot::cpu::PACKDOT_TARGET {
namespace {

template <class T>
concept NeedsWorkspace = requires(const T& op, Workspace& workspace) {
  reserve(op, workspace);
};

void reserve_any(const Op& any, Workspace& workspace) {
  std::visit(
      [&]<class T>(const T& op) {
        if constexpr (NeedsWorkspace<T>) reserve(op, workspace);
      },
      any);
}

std::string describe_any(const Op& any) {
  std::string text(name_of(any));
  std::visit(
      [&](const auto& op) {
        if constexpr (requires { details(op); }) text += ": " + details(op);
      },
      any);
  return text;
}

void run_any(const Op& any, Worker& worker, Workspace workspace) {
  std::visit(
      [&]<class T>(const T& op) {
        if constexpr (NeedsWorkspace<T>) {
          run(op, worker, workspace);
        } else {
          run(op, worker);
        }
      },
      any);
}

}  // namespace

const Target kTarget = {kLanes, reserve_any, describe_any, run_any};

}  // namespace packdot::cpu::PACKDOT_TARGET
