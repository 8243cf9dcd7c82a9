#include "backends/cuda/reservations.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/driver.h"

namespace packdot::cuda {
namespace {

struct Driver {
  decltype(cuDeviceGetAttribute)* attribute = PACKDOT_DRIVER_CALL(cuDeviceGetAttribute);
  decltype(cuMemGetAllocationGranularity)* granularity =
      PACKDOT_DRIVER_CALL(cuMemGetAllocationGranularity);
  decltype(cuMemAddressReserve)* reserve = PACKDOT_DRIVER_CALL(cuMemAddressReserve);
  decltype(cuMemAddressFree)* free = PACKDOT_DRIVER_CALL(cuMemAddressFree);
  decltype(cuMemCreate)* create = PACKDOT_DRIVER_CALL(cuMemCreate);
  decltype(cuMemRelease)* release = PACKDOT_DRIVER_CALL(cuMemRelease);
  decltype(cuMemMap)* map = PACKDOT_DRIVER_CALL(cuMemMap);
  decltype(cuMemUnmap)* unmap = PACKDOT_DRIVER_CALL(cuMemUnmap);
  decltype(cuMemSetAccess)* allow = PACKDOT_DRIVER_CALL(cuMemSetAccess);
};

const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

void check_driver(CUresult status, std::string_view doing, size_t bytes) {
  // The runtime's codes are the driver's.
  check_memory(static_cast<cudaError_t>(status), doing, bytes);
}

}  // namespace

class Reservations::Range {
 public:
  Range(int index, size_t bytes) {
    memory_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    memory_.location = {CU_MEM_LOCATION_TYPE_DEVICE, index};
    check_driver(driver().granularity(&granule_, &memory_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                 "reserving", bytes);
    bytes_ = granules_for(bytes) * granule_;
    check_driver(driver().reserve(&start_, bytes_, 0, 0, 0), "reserving", bytes);
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;

  ~Range() {
    finish_work(memory_.location.id);
    for (const auto& [first, end] : mapped_) driver().unmap(at(first), at(end) - at(first));
    driver().free(start_, bytes_);
  }

  void* start() const { return std::bit_cast<void*>(start_); }

  void commit(size_t first_byte, size_t end_byte) {
    const size_t end = granules_for(std::min(end_byte, bytes_));
    for (size_t first = first_byte / granule_; first < end;) {
      const auto next = mapped_.upper_bound(first);
      if (next != mapped_.begin()) first = std::max(first, std::prev(next)->second);
      const size_t gap_end = next == mapped_.end() ? end : std::min(end, next->first);
      if (first < gap_end) map(first, gap_end);
      first = gap_end;
    }
  }

 private:
  size_t granules_for(size_t bytes) const { return (bytes + granule_ - 1) / granule_; }
  CUdeviceptr at(size_t granule) const { return start_ + granule * granule_; }

  void map(size_t first, size_t end) {
    const size_t bytes = at(end) - at(first);
    CUmemGenericAllocationHandle handle = 0;
    check_driver(driver().create(&handle, bytes, &memory_, 0), "allocating", bytes);
    const CUresult mapped = driver().map(at(first), bytes, 0, handle, 0);
    driver().release(handle);  // the mapping keeps the memory
    check_driver(mapped, "mapping", bytes);
    const CUmemAccessDesc access = {memory_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUresult allowed = driver().allow(at(first), bytes, &access, 1);
    if (allowed != CUDA_SUCCESS) driver().unmap(at(first), bytes);
    check_driver(allowed, "mapping", bytes);
    mapped_[first] = end;
  }

  CUmemAllocationProp memory_{};
  size_t granule_ = 0;
  size_t bytes_ = 0;
  CUdeviceptr start_ = 0;
  std::map<size_t, size_t> mapped_;  ///< from the first granule of each mapping to its end
};

std::shared_ptr<void> Reservations::reserve(size_t bytes) {
  const DeviceScope scope(gpu_.index());
  int maps = 0;
  driver().attribute(&maps, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, gpu_.index());
  if (maps == 0) return gpu_.allocate(bytes);
  std::erase_if(ranges_, [](const auto& entry) { return entry.second.expired(); });
  const auto range = std::make_shared<Range>(gpu_.index(), bytes);
  ranges_[range->start()] = range;
  return {range, range->start()};
}

void Reservations::commit(const Tensor& view) const {
  const auto found = ranges_.find(view.memory);
  const std::shared_ptr<Range> range = found == ranges_.end() ? nullptr : found->second.lock();
  if (!range) return;
  const DeviceScope scope(gpu_.index());
  range->commit(view.offset, view.offset + view.cols);
}

}  // namespace packdot::cuda
