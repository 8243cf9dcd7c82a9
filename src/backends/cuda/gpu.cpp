#include "backends/cuda/gpu.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <map>
#include <string>

#include "backends/cuda/kernels/hopper/gemm.h"
#include "backends/cuda/kernels/norm.h"
#include "core/check.h"
#include "core/sizes.h"

namespace packdot::cuda {
namespace {

std::optional<PreferredShape> shape_from_environment() {
  constexpr size_t kMatvec = PreferredShape::kMatvec;
  constexpr size_t kLast = PreferredShape::kFolded;
  static_assert(kMatvec == kBlockShapes.size() && kLast == kMatvec + 1 + kGemmShapes.size());
  const char* text = std::getenv("PACKDOT_CUDA_SHAPE");
  if (text == nullptr || *text == '\0') return std::nullopt;
  for (size_t index = 0; index <= kLast; ++index) {
    if (text == std::to_string(index)) return PreferredShape{index};
    for (int splits = 1; index > kMatvec && splits <= kMostClusterBlocks; ++splits) {
      if (text == fmt::format("{}/{}", index, splits)) return PreferredShape{index, splits};
    }
  }
  fail("PACKDOT_CUDA_SHAPE must be 0 to {}, and from {} may end in /1 to /{}, but is {}", kLast,
       kMatvec + 1, kMostClusterBlocks, text);
}

cudaLaunchAttribute cluster_of(int size) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  return attribute;
}

}  // namespace

void check_cuda(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next caller to ask would be told of it again
  const std::string message = fmt::format("cuda: {} while {}", cudaGetErrorString(status), doing);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(message);
}

void check_memory(cudaError_t status, std::string_view doing, size_t bytes) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw OutOfMemory(shortage(bytes, "the GPU", free_device_memory()));
  }
  if (status != cudaSuccess) check_cuda(status, fmt::format("{} {} bytes", doing, bytes));
}

std::optional<uint64_t> free_device_memory() {
  int index = 0;
  int integrated = 0;
  size_t free = 0;
  size_t total = 0;
  check_cuda(cudaGetDevice(&index), "finding the current device");
  check_cuda(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, index),
             "querying the device");
  if (integrated != 0) return std::nullopt;  // it would count the host's cached files as taken
  check_cuda(cudaMemGetInfo(&free, &total), "querying the device");
  return free;
}

std::mutex& capture_mutex() {
  static std::mutex mutex;
  return mutex;
}

void finish_work(int index) {
  const std::scoped_lock no_capture(capture_mutex());
  int previous = index;
  cudaGetDevice(&previous);
  cudaSetDevice(index);
  cudaDeviceSynchronize();
  cudaSetDevice(previous);
}

DeviceScope::DeviceScope(int index) : index_(index) {
  check_cuda(cudaGetDevice(&previous_), "finding the current device");
  // Even if it is the current one: a new thread has no context, which the driver's own calls need.
  check_cuda(cudaSetDevice(index), "selecting the device");
}

DeviceScope::~DeviceScope() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

Gpu::Gpu(int index, Variant variant)
    : index_(index), int8_use_(variant.int8), preferred_shape_(shape_from_environment()) {
  const DeviceScope scope(index);
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, index), "querying the device");
    return value;
  };
  multiprocessors_ = attribute(cudaDevAttrMultiProcessorCount);
  most_shared_bytes_ = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  if (variant.portable) {
    most_shared_bytes_ = kPortableSharedBytes;
    carveout_ = 100 * kPortableSharedBytes / attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  }
  l2_bytes_ = attribute(cudaDevAttrL2CacheSize);
  most_streamed_bytes_ = attribute(cudaDevAttrMaxAccessPolicyWindowSize);
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  hopper_ = !variant.portable && major == 9;
  slow_float_sums_ =
      major == 12 || (major == 8 && attribute(cudaDevAttrComputeCapabilityMinor) > 0);
  has_pool_ = attribute(cudaDevAttrMemoryPoolsSupported) != 0;
  // The code's version decides, not the device's: kernels built for an older one do not wait.
  cudaFuncAttributes code{};
  check_cuda(cudaFuncGetAttributes(&code, norm_kernel({}).function), "loading the kernels");
  overlaps_launches_ = !variant.portable && code.ptxVersion >= 90;
  for (int size = 1; hopper_ && size <= kMostClusterBlocks; ++size) {
    resident_clusters_[0][size - 1] = count_clusters(size, kOverHalfSharedBytes);
    resident_clusters_[1][size - 1] = count_clusters(size, kHalfSharedBytes);
  }
  check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
}

Gpu::~Gpu() { cudaStreamDestroy(stream_); }

std::shared_ptr<void> Gpu::allocate(size_t bytes) const {
  const DeviceScope scope(index_);
  void* memory = nullptr;
  check_memory(cudaMalloc(&memory, std::max<size_t>(bytes, 1)), "allocating", bytes);
  return {memory, cudaFree};
}

std::shared_ptr<void> Gpu::allocate_tightly(size_t bytes) const {
  if (!has_pool_) return allocate(bytes);
  const DeviceScope scope(index_);
  void* memory = nullptr;
  check_memory(cudaMallocAsync(&memory, bytes, stream_), "allocating", bytes);
  return {memory, [index = index_](void* pooled) {
            finish_work(index);  // for a pool's memory, cudaFree does not wait for kernels
            cudaFree(pooled);
            finish_work(index);  // only now does the pool give it back
          }};
}

void Gpu::upload(void* to, std::span<const std::byte> from, void* on) const {
  const DeviceScope scope(index_);
  check_cuda(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream(on)),
             "copying to the device");
  // Pageable memory has been staged by now, but pinned memory is read later.
  cudaPointerAttributes source{};
  check_cuda(cudaPointerGetAttributes(&source, from.data()), "copying to the device");
  if (source.type == cudaMemoryTypeUnregistered) return;
  check_cuda(cudaStreamSynchronize(stream(on)), "copying to the device");
}

void Gpu::download(const void* from, std::span<std::byte> to) const {
  const DeviceScope scope(index_);
  check_cuda(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, stream_),
             "copying from the device");
  synchronize();
}

void Gpu::copy(void* to, const void* from, size_t bytes, void* on) const {
  const DeviceScope scope(index_);
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream(on)),
             "copying within the device");
}

void Gpu::synchronize() const { check_cuda(cudaStreamSynchronize(stream_), "running kernels"); }

void Gpu::configure(const void* kernel) const {
  // A kernel's attributes belong to the device, which variants may share.
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, int> configured;
  const std::scoped_lock lock(mutex);
  int& shared_bytes = configured[{index_, kernel}];
  if (shared_bytes == most_shared_bytes_) return;
  cudaFuncAttributes fixed{};
  check_cuda(cudaFuncGetAttributes(&fixed, kernel), "loading a kernel");
  if (const int most = most_shared_bytes_ - static_cast<int>(fixed.sharedSizeBytes);
      most > fixed.maxDynamicSharedSizeBytes) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
               "configuring a kernel");
  }
  // Kernels share a multiprocessor only if they divide it alike between L1 and shared memory.
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout_),
      "configuring a kernel");
  shared_bytes = most_shared_bytes_;
}

int Gpu::count_clusters(int size, int shared_bytes) const {
  const void* kernel = norm_kernel({}).function;  // any will do: shared memory decides
  configure(kernel);
  cudaLaunchAttribute cluster = cluster_of(size);
  const cudaLaunchConfig_t config{dim3(size), dim3(kWarp), static_cast<size_t>(shared_bytes),
                                  nullptr,    &cluster,    1};
  int count = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, &config), "querying the device");
  return count;
}

void Gpu::launch(const void* kernel, const Grid& grid, const void* args,
                 cudaStream_t stream) const {
  check(grid.blocks <= std::numeric_limits<int>::max(), "cuda: {} blocks are too many for one op",
        grid.blocks);
  check(grid.shared_bytes <= most_shared_bytes_,
        "cuda: a block needs {} bytes of shared memory, but can have {}", grid.shared_bytes,
        most_shared_bytes_);
  configure(kernel);
  // Two blocks of over half cannot share a multiprocessor, and nor can two of half while the kernel
  // before them, of over half, is still there.
  const int spread_bytes =
      last_shared_bytes_ == kOverHalfSharedBytes ? kHalfSharedBytes : kOverHalfSharedBytes;
  last_shared_bytes_ = grid.spread ? spread_bytes : grid.shared_bytes;

  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (overlaps_launches_ && grid.overlaps) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) attributes[count++] = cluster_of(grid.cluster);
  if (const size_t bytes = std::min(grid.streamed.size(), most_streamed_bytes_); bytes > 0) {
    attributes[count].id = cudaLaunchAttributeAccessPolicyWindow;
    attributes[count++].val.accessPolicyWindow = {const_cast<std::byte*>(grid.streamed.data()),
                                                  bytes, 1, cudaAccessPropertyStreaming,
                                                  cudaAccessPropertyStreaming};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks), grid.slices),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(last_shared_bytes_),
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  void* pointers[] = {const_cast<void*>(args)};
  check_cuda(cudaLaunchKernelExC(&config, kernel, pointers), "launching a kernel");
}

}  // namespace packdot::cuda
