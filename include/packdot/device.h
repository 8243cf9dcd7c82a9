#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"
#include "packdot/format.h"
#include "packdot/matrix.h"
#include "packdot/ops.h"
#include "packdot/tensor.h"

namespace packdot {

class Backend;
class Replay;

struct DeviceInfo {
  /// What Device::open takes: "reference", "cpu", "cpu:avx2", "cuda:0", "webgpu:0".
  std::string name;
  /// The hardware, or why the device cannot be used.
  std::string description;
  bool available = true;
};

/// Every back end in this build, with each of its devices and SIMD targets.
PACKDOT_API std::vector<DeviceInfo> list_devices();

struct DeviceOptions {
  int threads = 0;  ///< for CPU kernels and for repacking; 0: every core the process may use
  /// Unless 0, the most bytes that a GPU's matrices and buffers take. A language model keeps on the
  /// CPU what is then left without room. The driver's own memory is not counted.
  uint64_t gpu_memory = 0;
};

enum class DeviceKind : uint8_t {
  Host,  ///< the CPU back end, or the reference
  Gpu,
  EmulatedGpu,  ///< a WebGPU driver that runs on the CPU
};

struct LoadOptions {
  bool finite = false;  ///< refuses a weight or a scale that is infinite or NaN
  /// For the Experts op, and no other: the rows are those of this many equal experts, one after
  /// another. If gates and ups differ in layout, the parts are each expert's gate and then its up.
  int experts = 0;
};

/// Where an op runs, for callers that manage their own streams and memory.
struct Launch {
  /// A cudaStream_t; null is the device's own stream, so pass cudaStreamLegacy for CUDA's default.
  void* stream = nullptr;
  /// U8 [1, at least Device::workspace_bytes], 256-byte aligned, with any contents. If absent the
  /// device lends its own, which may allocate and serves one call at a time.
  Tensor workspace;
};

/// Device memory, freed with the last copy.
class PACKDOT_API Buffer {
 public:
  Buffer() = default;
  Buffer(std::shared_ptr<void> memory, const Tensor& tensor)
      : memory_(std::move(memory)), tensor_(tensor) {}

  const Tensor& tensor() const { return tensor_; }
  operator const Tensor&() const { return tensor_; }

 private:
  std::shared_ptr<void> memory_;
  Tensor tensor_;
};

/// Waits for a copy to the host, and gives its bytes, which last as long as it does.
using QueuedDownload = std::function<std::span<const std::byte>()>;

/// Ops that were checked and prepared once. It keeps their matrices alive, but not their tensors.
class PACKDOT_API Program {
 public:
  Program() = default;
  explicit Program(std::shared_ptr<Replay> replay) : replay_(std::move(replay)) {}

  /// Queues the ops on the device's own stream.
  void run() const;

 private:
  std::shared_ptr<Replay> replay_;
};

/// A back end and one of its devices. Copies share it; use it from one thread at a time.
///
/// Work on the device's own stream happens in the order of the calls, and may go on after they
/// return. Only `download` and `synchronize` wait for it.
class PACKDOT_API Device {
 public:
  /// Takes a name from list_devices(), a back end's name alone, or "auto": CUDA or else the CPU.
  /// With several names joined by "+", a language model divides its layers among them. All else
  /// runs on the first.
  static Device open(std::string_view name = "auto", const DeviceOptions& options = {});

  DeviceInfo info() const;
  /// This one, and then those that were joined to it.
  std::vector<Device> members() const;
  /// Where "auto" has led to the CPU, opens any WebGPU device that should beat it. LanguageModel,
  /// Engine and ImagePipeline try that first.
  std::optional<Device> for_models() const;
  DeviceKind kind() const;
  const DeviceOptions& options() const;
  /// Whether Tensor::memory names a buffer from `allocate`, as on WebGPU, and is no address.
  bool uses_handles() const;

  /// How many more bytes it can hold now. WebGPU tells only what is left of
  /// DeviceOptions::gpu_memory.
  std::optional<uint64_t> free_memory() const;
  /// Uninitialised and contiguous.
  Buffer allocate(DType type, int64_t rows, int64_t cols) const;
  /// The same, but it may take only addresses, which suits a pool that is seldom full. Nothing may
  /// read or write a row before `commit` has been called for it.
  Buffer reserve(DType type, int64_t rows, int64_t cols) const;
  /// Gives memory to a view of a buffer, unless it has some already. Throws if there is too little.
  void commit(const Tensor& view) const;
  /// The same for several. A CPU gives memory as rows are written, and so can tell only this way
  /// that views do not fit together.
  void commit_all(std::span<const Tensor> views) const;
  /// Copies between host bytes and the whole of a contiguous tensor. `stream` is as in Launch.
  void upload(const Tensor& to, std::span<const std::byte> from, void* stream = nullptr) const;
  void download(const Tensor& from, std::span<std::byte> to) const;
  /// Queues the copy. If the device `queues_downloads`, the host can queue more work before it
  /// waits for this; otherwise it waits now.
  QueuedDownload queue_download(const Tensor& from) const;
  bool queues_downloads() const;
  /// Copies between contiguous tensors of as many bytes, which do not overlap.
  void copy(const Tensor& to, const Tensor& from, void* stream = nullptr) const;
  void synchronize() const;

  /// Repacks weights without loss. The source is not needed afterwards.
  Matrix load(const PackedMatrix& weights) const;
  /// Stacks the rows of `parts`, which have one width but may differ in format.
  Matrix load(std::span<const PackedMatrix> parts) const;
  Matrix load(std::span<const PackedMatrix> parts, const LoadOptions& options) const;
  /// Whether it was loaded on this device.
  bool holds(const Matrix& matrix) const;
  /// Reads the parts back, in their formats and with the very same weights. A dense part is never
  /// transposed, and absent zero points are spelled out.
  std::vector<PackedMatrix> unload(const Matrix& matrix) const;
  /// Uses a copy of Matrix::memory() that the caller keeps alive, aligned to 16 bytes. `like` is
  /// the one part that was loaded, without its arrays. The bytes suit only a device of the same
  /// name in the same release, so store what `unload` gives.
  Matrix adopt(const PackedMatrix& like, const Tensor& memory) const;
  /// A matrix of this GPU that shares the memory of one on the CPU. Each op copies it to `room`
  /// first, which is U8 [1, any], aligned to 256 bytes, and kept alive by the caller. Only the two
  /// matrices of one Experts need rooms apart. It is absent if the room is too small, or if the
  /// device, the shape or the format does not allow it.
  Matrix stream(const Matrix& on_cpu, const Tensor& room) const;

  size_t workspace_bytes(const Op& op) const;
  /// The kernel that `run` would choose.
  std::string describe(const Op& op) const;
  /// Checks and queues one op. Given a workspace it neither allocates nor waits, so it can be
  /// captured in a CUDA graph.
  void run(const Op& op, const Launch& launch = {}) const;

  /// Prepares ops for replay. Programs that never run at the same time may share a workspace; if
  /// it is absent, the program gets its own.
  Program record(std::vector<Op> ops, const Tensor& workspace = {}) const;
  /// The row count to record for a batch of `rows`: a device on which recording is costly rounds
  /// up, so that few programs serve every batch.
  int64_t batch_bucket(int64_t rows) const;

 private:
  struct State;
  explicit Device(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace packdot
