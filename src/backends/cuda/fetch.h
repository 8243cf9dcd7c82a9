// Weights that stay on the host, and cross the bus each time that an op uses them.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "backends/cuda/launcher.h"
#include "ops/backend.h"

namespace packdot::cuda {

class Fetcher {
 public:
  explicit Fetcher(const Gpu& gpu) : gpu_(gpu) {}

  /// As Backend::stream.
  std::unique_ptr<const Weights> stream(const HostWeights& weights, std::byte* room);

 private:
  struct Map;

  /// Null if the layout has none.
  std::shared_ptr<const Map> map_for(Backend& host, Layout layout, int panel_rows);

  const Gpu& gpu_;
  std::map<std::tuple<SchemeId, int, int>, std::shared_ptr<const Map>> maps_;
};

/// Whether it lies on the host.
bool is_fetched(const Matrix& matrix);

/// Comes before the op's own kernels. It does nothing for weights that lie on the device.
void fetch_weights(Launcher& launcher, const Op& op);

}  // namespace packdot::cuda
