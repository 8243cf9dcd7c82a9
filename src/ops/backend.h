// What a back end provides. Device checks every argument first, so kernels trust their operands'
// shapes and types, though never the contents of index vectors.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/fork.h"
#include "formats/unpack.h"
#include "packdot/device.h"
#include "packdot/ops.h"

namespace packdot {

/// Unpacks a row of repacked weights, on any thread. A back end may have moved a power of two from
/// F32 weights to their row's scale.
using RowReader = std::function<void(int64_t row, UnpackedRow& out)>;

/// All that decides where a back end puts the bits of some weights.
struct WeightsShape {
  Layout layout;
  int64_t rows;
  int64_t cols;
  bool has_row_scales;
  int experts = 1;  ///< equal runs of the rows, each laid out as a matrix of its own
};

inline WeightsShape shape_of(const RowSource& source) {
  return {source.layout(), source.rows(), source.cols(), source.has_row_scales(), source.experts()};
}

/// Where the CPU keeps its weights, as offsets from Weights::memory. A panel has some neighbouring
/// rows, in the order of K, and takes the same bytes for every super-group, or else every group.
struct HostPanels {
  int rows = 0;
  int64_t panel_bytes = 0;
  int64_t odd_panels_at = 0;
  int64_t row_scales_at = 0;

  int64_t offset_of(int64_t panel) const {
    return panel % 2 * odd_panels_at + panel / 2 * panel_bytes;
  }
};

/// Rows of one layout, repacked by a back end.
class Weights {
 public:
  virtual ~Weights() = default;
  virtual size_t nbytes() const = 0;
  virtual DType preferred_input() const { return DType::F32; }
  /// Where all nbytes() lie, as a Tensor::memory; null if the back end cannot `adopt` them.
  virtual void* memory() const { return nullptr; }
  virtual std::optional<HostPanels> panels() const { return std::nullopt; }
};

struct MatrixSegment {
  int64_t first_row;
  int64_t rows;
  Layout layout;
  std::unique_ptr<const Weights> weights;
  bool has_row_scales;
};

/// A matrix is a stack of segments, so that q, k and v share one op even in a mixed-type file.
/// Experts have one segment, or one of all gates and one of all ups.
struct MatrixData {
  std::shared_ptr<Backend> backend;
  int64_t rows;
  int64_t cols;
  std::vector<MatrixSegment> segments;
  std::vector<PackedMatrix> parts;  ///< as loaded, without their arrays
  int experts = 0;
};

struct HostWeights {
  Backend& backend;
  const Weights& weights;
  WeightsShape shape;
};

class Replay {
 public:
  virtual ~Replay() = default;
  virtual void run() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual DeviceInfo info() const = 0;
  virtual DeviceKind kind() const { return DeviceKind::Gpu; }
  /// Refuses a child of fork, which lacks the threads of a GPU's driver.
  virtual void check_not_inherited() const;
  /// As Device::uses_handles.
  virtual bool uses_handles() const { return false; }

  virtual std::optional<uint64_t> free_memory() const { return std::nullopt; }
  /// The result is a Tensor::memory, and stays valid even if the back end is destroyed first.
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  virtual std::shared_ptr<void> reserve(size_t bytes) { return allocate(bytes); }
  /// Each is one row of U8.
  virtual void commit(std::span<const Tensor> /*views*/) {}
  /// The host bytes may be reused as soon as this returns.
  virtual void upload(const Tensor& to, std::span<const std::byte> from, void* stream) = 0;
  virtual void download(const Tensor& from, std::span<std::byte> to) = 0;
  /// By default it copies at once.
  virtual QueuedDownload queue_download(const Tensor& from, size_t bytes);
  virtual bool queues_downloads() const { return false; }
  virtual void copy(const Tensor& to, const Tensor& from, size_t bytes, void* stream) = 0;
  virtual void synchronize() = 0;

  virtual std::unique_ptr<const Weights> load(const RowSource& source) = 0;
  /// The weights outlive the result.
  virtual RowReader read(const Weights& weights) = 0;
  /// Reads nothing yet, since only the result tells how large `memory` has to be. Null if the back
  /// end does not offer it.
  virtual std::unique_ptr<const Weights> adopt(const WeightsShape& /*shape*/,
                                               const Tensor& /*memory*/) {
    return nullptr;
  }

  /// Weights that each op copies from the host to `room` first, which has to hold their nbytes().
  /// The host's outlive them. Null if the back end cannot.
  virtual std::unique_ptr<const Weights> stream(const HostWeights& /*weights*/,
                                                std::byte* /*room*/) {
    return nullptr;
  }

  /// Whether it takes this op with its `step`. If not, it is given the ops apart.
  virtual bool fuses_step(const Attention& /*op*/) const { return false; }
  /// Likewise for a `route`.
  virtual bool fuses_route(const Experts& /*op*/) const { return false; }
  /// And for the `rope` of a KvAppend.
  virtual bool fuses_rope() const { return false; }

  virtual size_t workspace_bytes(const Op& op) const = 0;
  virtual std::string describe(const Op& op) const = 0;
  /// Runs ops in order. They share `launch.workspace`, which is large enough for each.
  virtual void run(std::span<const Op> ops, const Launch& launch) = 0;

  /// Something quicker to repeat than `run`, or null. The arguments outlive the result.
  virtual std::unique_ptr<Replay> prepare(std::span<const Op> /*ops*/,
                                          const Tensor& /*workspace*/) {
    return nullptr;
  }
  virtual int64_t batch_bucket(int64_t rows) const { return rows; }

 private:
  int forks_ = fork_count();
};

/// The memory calls of a back end that computes in host memory.
class HostBackend : public Backend {
 public:
  DeviceKind kind() const override { return DeviceKind::Host; }
  void check_not_inherited() const override {}
  std::optional<uint64_t> free_memory() const override;
  std::shared_ptr<void> allocate(size_t bytes) override;
  std::shared_ptr<void> reserve(size_t bytes) override;
  /// Only checks that there is room: the system gives memory as it is touched.
  void commit(std::span<const Tensor> views) override;
  void upload(const Tensor& to, std::span<const std::byte> from, void* stream) override;
  void download(const Tensor& from, std::span<std::byte> to) override;
  void copy(const Tensor& to, const Tensor& from, size_t bytes, void* stream) override;
  void synchronize() override {}
};

/// How the runtime finds a back end. Each defines one in its `backend.h`.
struct BackendFactory {
  std::string_view name;
  std::vector<DeviceInfo> (*list)();
  /// `variant` is what follows the colon of a device's name; empty asks for the best.
  std::shared_ptr<Backend> (*open)(std::string_view variant, const DeviceOptions& options);
};

}  // namespace packdot
