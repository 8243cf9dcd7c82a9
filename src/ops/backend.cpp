#include "ops/backend.h"

#include <algorithm>

#include "core/memory.h"

namespace packdot {

std::shared_ptr<void> HostBackend::allocate(size_t bytes) { return allocate_host(bytes); }

void HostBackend::upload(const Tensor& to, std::span<const std::byte> from, void* /*stream*/) {
  std::ranges::copy(from, to.row(0));
}

void HostBackend::download(const Tensor& from, std::span<std::byte> to) {
  std::copy_n(from.row(0), to.size(), to.data());
}

void HostBackend::copy(const Tensor& to, const Tensor& from, size_t bytes, void* /*stream*/) {
  download(from, {to.row(0), bytes});
}

}  // namespace packdot
