#include "calibration/products.h"

#include "core/math.h"
#include "packdot/host.h"
#include "packdot/quantize.h"
#include "runtime/transfer.h"

namespace packdot::calibration {
namespace {

constexpr int64_t kTokensAtOnce = 2048;

Tensor host_tensor(const auto& values) {
  return {const_cast<float*>(values.data()), DType::F32, values.rows(), values.cols(),
          values.outerStride()};
}

/// Pads the rows of `to` with zeros.
void transpose(const ConstFloatsRef& from, FloatsRef to, int threads) {
  constexpr int kTile = 16;
  to.rightCols(to.cols() - from.rows()).setZero();
  parallel_for(from.cols(), kTile, threads, [&](int64_t first, int64_t end) {
    for (int64_t row = 0; row < from.rows(); row += kTile) {
      const int64_t rows = std::min<int64_t>(kTile, from.rows() - row);
      // Either way the rows lie a power of two apart, so they would evict each other.
      Eigen::Matrix<float, kTile, kTile, Eigen::RowMajor> tile;
      tile.topLeftCorner(rows, end - first) = from.block(row, first, rows, end - first);
      to.block(first, row, end - first, rows) = tile.topLeftCorner(rows, end - first).transpose();
    }
  });
}

}  // namespace

Floats floats_of(const PackedMatrix& matrix) {
  Floats values(matrix.rows, matrix.cols);
  dequantize(matrix, {values.data(), static_cast<size_t>(values.size())});
  return values;
}

PackedMatrix as_matrix(const Floats& values) {
  return {.rows = values.rows(),
          .cols = values.cols(),
          .data = std::as_bytes(std::span(values.data(), values.size()))};
}

void upload(const Device& device, const Tensor& to, const ConstFloatsRef& from) {
  device.upload(to, std::as_bytes(std::span(from.data(), from.size())));
}

void download(const Device& device, const Tensor& from, FloatsRef to) {
  device.download(from, std::as_writable_bytes(std::span(to.data(), to.size())));
}

Products::Products(Device device, int threads)
    : device_(std::move(device)), cpu_(Device::open("cpu", {threads})), threads_(threads) {}

void Products::add_exact(FloatsRef y, const ConstFloatsRef& x, const Floats& weights,
                         float factor) const {
  if (x.size() == 0 || y.size() == 0) return;
  PackedMatrix scaled = as_matrix(weights);
  scaled.multiplier = factor;
  Linear op = {host_tensor(x), cpu_.load(scaled), host_tensor(y)};
  op.residual = op.y;
  cpu_.run(op);
}

PackedMatrix Products::quick(const PackedMatrix& weights) const {
  if (weights.format > Format::BF16 || fitted_format(Format::Q8_0, weights.cols) != Format::Q8_0)
    return weights;
  return quantize(weights, Format::Q8_0, {.threads = threads_});
}

Floats Products::multiply(const Floats& x, std::span<const PackedMatrix> parts,
                          std::optional<Activation> gating, const std::vector<float>& bias) const {
  const Matrix weights = device_.load(parts);
  const Buffer biases = bias.empty() ? Buffer() : to_device(device_, bias);
  Floats y(x.rows(), gating ? weights.rows() / 2 : weights.rows());
  const int64_t most = std::clamp<int64_t>(x.rows(), 1, kTokensAtOnce);
  const Buffer in = device_.allocate(DType::F32, most, x.cols());
  const Buffer sums = device_.allocate(DType::F32, most, weights.rows());
  const Buffer out = gating ? device_.allocate(DType::F32, most, y.cols()) : sums;
  for (int64_t first = 0; first < x.rows(); first += most) {
    const int64_t count = std::min(most, x.rows() - first);
    const auto rows = [&](const Buffer& buffer) { return buffer.tensor().slice_rows(0, count); };
    upload(device_, rows(in), x.middleRows(first, count));
    device_.run(Linear{rows(in), weights, rows(sums), {}, biases});
    if (gating) device_.run(SwiGlu{rows(sums), rows(out), *gating});
    download(device_, rows(out), y.middleRows(first, count));
  }
  return y;
}

Moments Products::moments(const Floats& x, const Floats& a) const {
  const int64_t half = x.rows() / 2;
  const auto part = [&](int64_t first, int64_t count) {
    return stacked_moments(x.middleRows(first, count),
                           a.cols() > 0 ? a.middleRows(first, count) : a.topRows(0));
  };
  const Floats first = part(0, half), second = part(half, x.rows() - half);
  return {(first + second).topRows(x.cols()),
          {(first + second).bottomRows(a.cols()), (first - second).bottomRows(a.cols())}};
}

Floats Products::stacked_moments(const ConstFloatsRef& x, const ConstFloatsRef& a) const {
  constexpr int64_t kBand = 1024;
  const int64_t cols = x.cols();
  Floats sums = Floats::Zero(cols + a.cols(), cols);
  if (x.rows() == 0) return sums;
  // Tokens become the axis that is summed over, along which each channel has scales of its own.
  Floats channels(sums.rows(), round_up(ceil_div(x.rows(), ceil_div(x.rows(), kTokensAtOnce)), 32));
  const Buffer left = device_.allocate(DType::F32, channels.rows(), channels.cols());
  const Buffer total = device_.allocate(DType::F32, sums.rows(), cols);
  upload(device_, total, sums);
  for (int64_t first = 0; first < x.rows(); first += channels.cols()) {
    const int64_t count = std::min<int64_t>(channels.cols(), x.rows() - first);
    transpose(x.middleRows(first, count), channels.topRows(cols), threads_);
    if (a.cols() > 0)
      transpose(a.middleRows(first, count), channels.bottomRows(a.cols()), threads_);
    upload(device_, left, channels);
    for (int64_t col = 0; col < cols; col += kBand) {
      const int64_t width = std::min(kBand, cols - col);
      const auto below = [&](const Buffer& all) {
        return all.tensor().slice_rows(col, sums.rows() - col);
      };
      Linear op = {below(left), device_.load(quick(slice_rows(as_matrix(channels), col, width))),
                   below(total).slice_cols(col, width)};
      op.residual = op.y;
      device_.run(op);
      device_.synchronize();
    }
  }
  download(device_, total, sums);
  return sums;
}

}  // namespace packdot::calibration
