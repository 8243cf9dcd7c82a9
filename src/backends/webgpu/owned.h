#pragma once

#include <memory>
#include <type_traits>

namespace packdot::webgpu {

template <auto kRelease>
struct Releaser {
  void operator()(auto handle) const { kRelease(handle); }
};

/// One reference to an object of webgpu.h.
template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<kRelease>>;

}  // namespace packdot::webgpu
