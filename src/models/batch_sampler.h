// The Sample op for the predictions of a pass, with one upload and one download.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "packdot/device.h"
#include "packdot/sampler.h"

namespace packdot {

/// What a BatchSampler is drawing. Reading waits for the device.
class Draws {
 public:
  Draws() = default;

  void wait();
  /// Throws for a row that has none.
  Token token(int64_t row);
  /// For a row that asked for `alternatives`.
  ScoredToken scored(int64_t row, int alternatives);

 private:
  friend class BatchSampler;

  QueuedDownload download_;
  std::vector<int32_t> words_;  ///< tokens, log-probabilities and alternatives
  int64_t rows_ = 0;
  int64_t listed_ = 0;
};

class BatchSampler {
 public:
  BatchSampler(Device device, int64_t most_rows);

  int64_t rows() const { return std::ssize(settings_); }
  /// Forgets the rows of a batch that was not launched.
  void clear();
  /// Both add a row. `mask` is as in Sample::masks, or empty. Unless `alternatives` is negative,
  /// the row gets log-probabilities.
  void add_draw(Sampler& sampler, const History& history, std::span<const uint32_t> mask = {},
                int alternatives = -1);
  void add_given(Token token, int alternatives = -1);

  Draws launch(const Tensor& logits);
  /// The tokens of the latest launch, on the device.
  Tensor drawn() const { return results_; }

 private:
  Device device_;
  std::vector<SampleSettings> settings_;
  std::vector<LogitBias> biases_;
  std::vector<uint32_t> masks_;
  std::vector<std::byte> host_operands_;
  Buffer operands_;
  Buffer results_;
};

}  // namespace packdot
