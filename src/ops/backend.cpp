#include "ops/backend.h"

#include <algorithm>

#include "core/check.h"
#include "core/memory.h"
#include "core/memory_budget.h"

namespace packdot {

void Backend::check_not_inherited() const {
  if (forks_ == fork_count()) return;
  fail("{} was opened before this process forked, and a child cannot use it: start it with spawn",
       info().name);
}

QueuedDownload Backend::queue_download(const Tensor& from, size_t bytes) {
  std::vector<std::byte> copied(bytes);
  download(from, copied);
  return [copied = std::move(copied)] { return std::span(copied); };
}

std::optional<uint64_t> HostBackend::free_memory() const { return free_host_memory(); }

std::shared_ptr<void> HostBackend::allocate(size_t bytes) { return allocate_host(bytes); }

std::shared_ptr<void> HostBackend::reserve(size_t bytes) { return reserve_host(bytes); }

void HostBackend::commit(std::span<const Tensor> views) {
  std::vector<HostRange> ranges;
  for (const Tensor& view : views) ranges.emplace_back(view.row(0), view.cols);
  check_host_room(ranges);
}

void HostBackend::upload(const Tensor& to, std::span<const std::byte> from, void* /*stream*/) {
  std::copy_n(from.data(), from.size(), to.row(0));
}

void HostBackend::download(const Tensor& from, std::span<std::byte> to) {
  std::copy_n(from.row(0), to.size(), to.data());
}

void HostBackend::copy(const Tensor& to, const Tensor& from, size_t bytes, void* /*stream*/) {
  download(from, {to.row(0), bytes});
}

}  // namespace packdot
