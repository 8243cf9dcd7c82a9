#include "ops/delta_net.h"

#include "backends/reference/kernels.h"
#include "core/parallel.h"

namespace packdot::reference {
namespace {

/// One head of one sequence.
class DeltaHead {
 public:
  DeltaHead(const DeltaNet& op, const DeltaSequence& sequence, int head)
      : op_(op), shape_(op), head_(head), state_(shape_.head_floats()) {
    if (sequence.source != nullptr)
      std::copy_n(sequence.source + head * state_.size(), state_.size(), state_.begin());
  }

  void advance(int64_t m) {
    const size_t size = shape_.size;
    const std::vector<double> q = unit(convolve(m, DeltaShape::kQuery));
    const std::vector<double> k = unit(convolve(m, DeltaShape::kKey));
    std::vector<double> delta = convolve(m, DeltaShape::kValue);
    const double a = get(op_.a, m, head_) + get(op_.a_bias, 0, head_);
    const double softplus = std::max(a, 0.0) + std::log1p(std::exp(-std::abs(a)));
    const double decay = std::exp(get(op_.rates, 0, head_) * softplus);
    const double beta = sigmoid(get(op_.b, m, head_));

    for (size_t i = 0; i < size * size; ++i) state_[i] *= decay;
    for (size_t i = 0; i < size; ++i) add_scaled(delta.data(), -k[i], &state_[i * size], size);
    std::vector<double> o(size);
    for (size_t i = 0; i < size; ++i) {
      add_scaled(&state_[i * size], beta * k[i], delta.data(), size);
      add_scaled(o.data(), q[i] / std::sqrt(size), &state_[i * size], size);
    }
    normalize(o, op_.norm);
    for (int j = 0; j < shape_.size; ++j) {
      const int col = head_ * shape_.size + j;
      const double z = get(op_.z, m, col);
      set(op_.y, m, col, op_.sigmoid_gate ? sigmoid(z) * o[j] : swiglu(z, o[j]));
    }
  }

  void store(float* state) const {
    if (state != nullptr) std::ranges::copy(state_, state + head_ * state_.size());
  }

 private:
  std::vector<double> convolve(int64_t m, int part) {
    std::vector<double> y(shape_.size);
    for (int j = 0; j < shape_.size; ++j) {
      const int channel = shape_.channel(head_, part) + j;
      const auto history = [&](int token) -> double& {
        return state_[shape_.history_at(part, token) + j];
      };
      const double x = get(op_.qkv, m, channel);
      double sum = get(op_.taps, kDeltaHistory, channel) * x;
      for (int token = 0; token < kDeltaHistory; ++token) {
        sum += get(op_.taps, token, channel) * history(token);
        history(token) = token + 1 < kDeltaHistory ? history(token + 1) : x;
      }
      y[j] = swiglu(sum, 1);
    }
    return y;
  }

  static std::vector<double> unit(std::vector<double> values) {
    const double length = std::sqrt(dot(values, values) + kDeltaEps);
    for (double& value : values) value /= length;
    return values;
  }

  const DeltaNet& op_;
  DeltaShape shape_;
  int head_;
  std::vector<double> state_;
};

}  // namespace

void run(const DeltaNet& op, int threads) {
  const int heads = DeltaShape(op).heads;
  for (int64_t m = 0; m < op.y.rows; ++m) set_row(op.y, m, std::vector<double>(op.y.cols));
  parallel_for(op.sources.cols * heads, 1, threads, [&](int64_t task, int64_t end) {
    for (; task < end; ++task) {
      const DeltaSequence sequence(op, task / heads);
      if (sequence.tokens == 0) continue;
      DeltaHead head(op, sequence, static_cast<int>(task % heads));
      for (int64_t token = 0; token < sequence.tokens; ++token) {
        head.advance(sequence.first + token);
        if (token + 1 == sequence.snapshot_tokens) head.store(sequence.snapshot);
        head.store(DeltaSequence::intermediate(op, task / heads, token + 1));
      }
      head.store(sequence.target);
    }
  });
}

void run(const CausalConvolution& op, int /*threads*/) {
  const int64_t channels = op.x.cols, history = op.history();
  std::vector<double> sums(op.y.rows * channels);
  for (int64_t s = 0; s < op.sources.cols; ++s) {
    const DeltaSequence sequence(op, s);
    if (sequence.tokens == 0) continue;
    std::vector<double> inputs(history * channels);
    if (sequence.source != nullptr) std::copy_n(sequence.source, inputs.size(), inputs.begin());
    const auto store = [&](float* state) {
      if (state != nullptr) std::copy(inputs.end() - history * channels, inputs.end(), state);
    };
    for (int64_t token = 0; token < sequence.tokens; ++token) {
      const int64_t m = sequence.first + token;
      std::ranges::copy(get_row(op.x, m), std::back_inserter(inputs));
      for (int64_t j = 0; j < op.taps.rows; ++j) {
        for (int64_t c = 0; c < channels; ++c)
          sums[m * channels + c] +=
              get(op.taps, j, c) * inputs[(token + j * op.dilation) * channels + c];
      }
      if (token + 1 == sequence.snapshot_tokens) store(sequence.snapshot);
    }
    store(sequence.target);
  }
  for (int64_t m = 0; m < op.y.rows; ++m) {
    for (int64_t c = 0; c < channels; ++c)
      set(op.y, m, c, get(op.residual, m, c) + swiglu(sums[m * channels + c], 1));
  }
}

}  // namespace packdot::reference
