#include "random_weights.h"

#include <random>

#include "io/input_file.h"

namespace packdot::cli {
namespace {

/// Weights of a norm, from 0.5 to 1.5.
PackedMatrix random_gains(int64_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<float> gains(count);
  for (float& gain : gains) gain = 0.5F + static_cast<float>(random() >> 40) * 0x1p-24F;
  return quantize(gains, 1, count, Format::F32);
}

/// FNV-1a: unlike std::hash, it gives the same file with every compiler.
uint64_t seed_of(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char letter : name) hash = (hash ^ letter) * 0x100000001B3;
  return hash;
}

}  // namespace

PackedMatrix random_tensor(const CheckpointTensor& tensor, Format format, int threads) {
  const uint64_t seed = seed_of(tensor.name);
  const int64_t rows = tensor.shape[0];
  if (tensor.shape.size() == 1) return random_gains(rows, seed);
  return random_matrix(format, rows, element_count(tensor.shape) / rows, seed,
                       {.threads = threads});
}

}  // namespace packdot::cli
