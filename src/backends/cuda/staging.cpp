#include "backends/cuda/staging.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace packdot::cuda {

struct Staging::Slot {
  Slot() = default;
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot() {
    const std::scoped_lock no_capture(capture_mutex());  // freeing waits for the whole device
    cudaFreeHost(memory);
    if (copied != nullptr) cudaEventDestroy(copied);
  }

  void* memory = nullptr;
  size_t bytes = 0;
  cudaEvent_t copied = nullptr;
};

std::shared_ptr<Staging::Slot> Staging::take(size_t bytes) {
  constexpr size_t kMostSlots = 8;
  constexpr size_t kLeastBytes = 1 << 20;
  const auto fits = [&](const auto& slot) { return slot.use_count() == 1 && slot->bytes >= bytes; };
  // The slots are in the order of their last use, so the first is the first to be done.
  auto found = std::ranges::find_if(slots_, fits);
  if (found == slots_.end() ||
      (slots_.size() < kMostSlots && cudaEventQuery((*found)->copied) != cudaSuccess)) {
    auto slot = std::make_shared<Slot>();
    slot->bytes = std::bit_ceil(std::max(bytes, kLeastBytes));
    check_cuda(cudaMallocHost(&slot->memory, slot->bytes), "pinning memory");
    check_cuda(cudaEventCreateWithFlags(&slot->copied, cudaEventDisableTiming),
               "creating an event");
    found = slots_.insert(slots_.end(), std::move(slot));
  }
  std::rotate(found, found + 1, slots_.end());
  check_cuda(cudaEventSynchronize(slots_.back()->copied), "running kernels");
  return slots_.back();
}

void Staging::upload(void* to, std::span<const std::byte> from) {
  const DeviceScope scope(gpu_.index());
  const std::shared_ptr<Slot> slot = take(from.size());
  std::memcpy(slot->memory, from.data(), from.size());
  check_cuda(cudaMemcpyAsync(to, slot->memory, from.size(), cudaMemcpyHostToDevice, gpu_.stream()),
             "copying to the device");
  check_cuda(cudaEventRecord(slot->copied, gpu_.stream()), "copying to the device");
}

QueuedDownload Staging::queue_download(const void* from, size_t bytes) {
  const DeviceScope scope(gpu_.index());
  const std::shared_ptr<Slot> slot = take(bytes);
  check_cuda(cudaMemcpyAsync(slot->memory, from, bytes, cudaMemcpyDeviceToHost, gpu_.stream()),
             "copying from the device");
  check_cuda(cudaEventRecord(slot->copied, gpu_.stream()), "copying from the device");
  return [slot, bytes] {
    check_cuda(cudaEventSynchronize(slot->copied), "running kernels");
    return std::span(static_cast<const std::byte*>(slot->memory), bytes);
  };
}

}  // namespace packdot::cuda
