// Operands for the indexer's benchmarks.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "packdot/device.h"

namespace packdot::cli {

/// A causal batch in which every sequence has the same number of queries.
struct IndexShape {
  int queries = 0;
  std::vector<int> lengths;
  int heads = 64;
  int key_heads = 4;
  IndexFormat format;
  bool shuffled = false;

  int64_t tokens() const { return queries * std::ssize(lengths); }
  int64_t pages() const;
  int64_t key_bytes() const;
};

/// A BlockScores on uniformly random codes, with scales from a few binades, and its memory.
class RandomIndex {
 public:
  RandomIndex(const Device& device, const IndexShape& shape, uint64_t seed);

  const BlockScores& op() const { return op_; }

 private:
  Tensor keep(Buffer buffer) { return buffers_.emplace_back(std::move(buffer)); }
  IndexVectors vectors(const Device& device, int64_t rows, int64_t heads);

  std::mt19937_64 random_;
  std::vector<Buffer> buffers_;
  BlockScores op_;
};

}  // namespace packdot::cli
