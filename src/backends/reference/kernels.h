#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "core/floats.h"
#include "ops/backend.h"

namespace packdot::reference {

std::unique_ptr<const Weights> load(const RowSource& source);
RowReader read(const Weights& weights);

void run(const Linear& op, int threads);
void run(const TransposedLinear& op, int threads);
void run(const AddLora& op, int threads);
void run(const RmsNorm& op, int threads);
void run(const SwiGlu& op, int threads);
void run(const Embed& op, int threads);
void run(const GatherRows& op, int threads);
void run(const GatherCols& op, int threads);
void run(const Argmax& op, int threads);
void run(const Sample& op, int threads);
void run(const QkNormRope& op, int threads);
void run(const KvAppend& op, int threads);
void run(const Attention& op, int threads);
void run(const KvCompress& op, int threads);
void run(const PageRelevance& op, int threads);
void run(const TopBlocks& op, int threads);
void run(const ScorePages& op, int threads);
void run(const MixPages& op, int threads);
void run(const IndexQuantize& op, int threads);
void run(const IndexAppend& op, int threads);
void run(const ReorderScales& op, int threads);
void run(const BlockScores& op, int threads);
void run(const WeightedSum& op, int threads);
void run(const GroupNormFactors& op, int threads);
void run(const Convolution& op, int threads);
void run(const WideAttention& op, int threads);
void run(const Route& op, int threads);
void run(const Experts& op, int threads);
void run(const SigmoidGate& op, int threads);
void run(const DeltaNet& op, int threads);
void run(const HeadLinear& op, int threads);
void run(const NormAdd& op, int threads);
void run(const SoftCap& op, int threads);
void run(const IndexScores& op, int threads);
void run(const BlockMask& op, int threads);
void run(const CausalConvolution& op, int threads);
void run(const MixStreams& op, int threads);
void run(const AddToStreams& op, int threads);
void run(const MatchStreams& op, int threads);

std::vector<float> weight_row(const Matrix& matrix, int64_t row);
/// An input as that row of the matrix sees it: W8A8 rounds it to int8.
std::vector<double> as_input_of(const Matrix& matrix, int64_t row, std::vector<double> input);

/// A compressed page as [tokens, head_size].
std::vector<float> decode(const PageShape& shape, const std::byte* page,
                          const std::byte* shared_basis = nullptr);

/// The sequence of a ragged batch that owns row `m`, or -1.
int64_t sequence_of(const Tensor& query_starts, int64_t m);

/// Normalises each run of the weight's length, or does nothing if there is no weight.
void normalize(std::span<double> values, const Norm& norm);

struct Moments {
  explicit Moments(std::span<const double> values);

  double mean = 0;
  double variance = 0;
};

inline double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }
inline double swiglu(double gate, double up) { return gate / (1 + std::exp(-gate)) * up; }
double activate(Activation activation, double gate, double up);

// Most of the tests' time is spent in these two loops. They see only this back end's own vectors,
// so the sanitizers leave them alone.

template <class A, class B>
__attribute__((no_sanitize("address", "undefined"))) double dot(const A* a, const B* b,
                                                                size_t size) {
  double sums[4] = {};
  for (size_t i = 0; i + 4 <= size; i += 4) {
    for (size_t j = 0; j < 4; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (size_t i = size - size % 4; i < size; ++i) sums[0] += a[i] * b[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <class T>
__attribute__((no_sanitize("address", "undefined"))) void add_scaled(double* sums, double factor,
                                                                     const T* values, size_t size) {
  for (size_t i = 0; i < size; ++i) sums[i] += factor * values[i];
}

/// Over the length of `a`.
double dot(const auto& a, const auto& b) { return dot(a.data(), b.data(), a.size()); }

inline double get(const Tensor& tensor, int64_t row, int64_t col) {
  return load_float(tensor.row(row), tensor.type, col);
}

inline void set(const Tensor& tensor, int64_t row, int64_t col, double value) {
  store_float(tensor.row(row), tensor.type, col, static_cast<float>(value));
}

inline int64_t index_at(const Tensor& vector, int64_t i) { return vector.row<int32_t>(0)[i]; }

/// How many of the `length` keys of sequence `s` row `m` sees.
int64_t visible_keys(const auto& op, int64_t s, int64_t m, int64_t length) {
  if (!op.causal) return length;
  const int64_t start = index_at(op.query_starts, s);
  const int64_t queries = index_at(op.query_starts, s + 1) - start;
  const int64_t offset = op.query_offsets ? index_at(op.query_offsets, s) : length - queries;
  return std::clamp<int64_t>(m - start + offset + 1, 0, length);
}

inline std::vector<double> get_row(const Tensor& tensor, int64_t row) {
  std::vector<double> values(tensor.cols);
  for (int64_t col = 0; col < tensor.cols; ++col) values[col] = get(tensor, row, col);
  return values;
}

template <class Values>
void set_row(const Tensor& tensor, int64_t row, const Values& values) {
  for (int64_t col = 0; col < tensor.cols; ++col) set(tensor, row, col, values[col]);
}

}  // namespace packdot::reference
