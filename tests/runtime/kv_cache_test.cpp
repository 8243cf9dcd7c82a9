#include "packdot/kv_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "runtime/transfer.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

constexpr int kSize = 64;
constexpr KvCacheShape kShape = {.layers = 2,
                                 .heads = 2,
                                 .kv_heads = 1,
                                 .head_size = kSize,
                                 .context = 1024,
                                 .sequences = 3,
                                 .batch_tokens = 700};
constexpr int kWidth = 4 * kSize;  // two queries, a key and a value

/// A token stands for its own random row, which differs from layer to layer.
using Tokens = std::vector<int>;

Tokens run_of(int first, int count) {
  Tokens tokens(count);
  std::generate(tokens.begin(), tokens.end(), [&] { return first++; });
  return tokens;
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<float> rows_of(const Tokens& tokens, int layer) {
  std::vector<float> rows;
  for (const int token : tokens) {
    std::mt19937 random(2 * token + layer);
    std::normal_distribution<float> normal;
    for (int i = 0; i < kWidth; ++i) rows.push_back(normal(random));
  }
  return rows;
}

/// What the last of `tokens` gets in the last layer.
std::vector<float> dense_attention(const Tokens& tokens) {
  const std::vector<float> rows = rows_of(tokens, kShape.layers - 1);
  std::vector<float> y(2 * kSize);
  for (int head = 0; head < 2; ++head) {
    const float* q = &rows[rows.size() - kWidth + head * kSize];
    double total = 0;
    for (size_t at = 2 * kSize; at < rows.size(); at += kWidth) {
      double score = 0;
      for (int d = 0; d < kSize; ++d) score += q[d] * rows[at + d];
      const double weight = std::exp(score / std::sqrt(kSize));
      for (int d = 0; d < kSize; ++d) y[head * kSize + d] += weight * rows[at + kSize + d];
      total += weight;
    }
    for (int d = 0; d < kSize; ++d) y[head * kSize + d] /= total;
  }
  return y;
}

class Cache : public OnEveryDevice {
 protected:
  /// Runs a pass, and returns the output of its last token in the last layer.
  std::vector<float> feed(KvCache& cache, const std::vector<Tokens>& batch) const {
    std::vector<int32_t> counts;
    Tokens all;
    for (const Tokens& tokens : batch) {
      counts.push_back(static_cast<int32_t>(tokens.size()));
      all = joined(all, tokens);
    }
    cache.advance(counts);
    const Buffer y = device().allocate(DType::F32, std::ssize(all), 2 * kSize);
    for (int layer = 0; layer < kShape.layers; ++layer) {
      const Buffer rows = to_device(device(), rows_of(all, layer), std::ssize(all));
      const Tensor& x = rows;
      cache.attend({layer, x.slice_cols(0, 2 * kSize), x.slice_cols(2 * kSize, kSize),
                    x.slice_cols(3 * kSize, kSize), y});
      device().synchronize();
    }
    return to_host(device(), y.tensor().slice_rows(std::ssize(all) - 1, 1));
  }

  static void expect_near(const std::vector<float>& got, const Tokens& tokens, float bound) {
    const std::vector<float> expected = dense_attention(tokens);
    for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], expected[i], bound) << i;
  }

  /// For keys, values and probabilities in f16.
  static constexpr float kExact = 3e-3F;
};
INSTANTIATE_TEST_SUITE_P(, Cache, testing::ValuesIn(list_devices()), device_name);

TEST_P(Cache, RaggedPassesGiveCausalAttention) {
  for (const auto& [preset, bound] : {std::pair("f16", kExact), {"affine8", 1e-2F}}) {
    KvCache cache(device(), kShape, kv_preset(preset));
    expect_near(feed(cache, {run_of(0, 100), {}, run_of(1000, 70)}), run_of(1000, 70), bound);
    expect_near(feed(cache, {run_of(100, 93), {}, {}}), run_of(0, 193), bound);
    expect_near(feed(cache, {{193}, {7}, {1070}}), run_of(1000, 71), bound);
    EXPECT_EQ(cache.length(0), 194);
    EXPECT_EQ(cache.length(1), 1);
  }
}

TEST_P(Cache, TheOpsBeforeTheLastFillIt) {
  KvCache cache(device(), kShape);
  EXPECT_EQ(cache.bytes_per_token(), 2 * kSize * 2 * kShape.layers);
  cache.advance(std::vector{70, 0, 0});
  const Buffer y = device().allocate(DType::F32, 70, 2 * kSize);
  for (int layer = 0; layer < kShape.layers; ++layer) {
    const Buffer rows = to_device(device(), rows_of(run_of(0, 70), layer), 70);
    const Tensor& x = rows;
    std::vector<Op> ops =
        cache.ops({layer, x.slice_cols(0, 2 * kSize), x.slice_cols(2 * kSize, kSize),
                   x.slice_cols(3 * kSize, kSize), y});
    ASSERT_TRUE(std::holds_alternative<Attention>(ops.back()));
    ops.pop_back();
    const Program program = device().record(ops);
    program.run();
    device().synchronize();
  }
  expect_near(feed(cache, {{70}, {}, {}}), run_of(0, 71), kExact);
}

TEST_P(Cache, CompressionSavesMemory) {
  const auto bytes = [&](const char* preset) {
    KvCache cache(device(), kShape, kv_preset(preset));
    feed(cache, {run_of(0, 640), {}, {}});
    feed(cache, {{640}, {}, {}});
    return cache.bytes_in_use();
  };
  EXPECT_EQ(bytes("f16"), 11 * 64 * 2 * kSize * 2 * kShape.layers);
  EXPECT_LT(bytes("affine4"), bytes("f16") * 0.4);
}

TEST_P(Cache, CopiesGoOnAsTheOriginalWouldHave) {
  KvOptions sparse = kv_preset("affine4");
  sparse.sparse = 1;
  for (const KvOptions& options : {kv_preset("f16"), kv_preset("compact"), sparse}) {
    KvCache cache(device(), kShape, options);
    feed(cache, {run_of(2000, 20), run_of(0, 600), run_of(3000, 9)});
    cache.reorder(std::vector{1, 1, 1});
    const std::vector<float> original = feed(cache, {run_of(600, 150), {}, {}});
    feed(cache, {{}, run_of(5000, 150), {}});
    EXPECT_EQ(feed(cache, {{}, {}, run_of(600, 150)}), original);
  }
}

TEST_P(Cache, TheIndexOfAWideHeadCountsBothHalves) {
  constexpr int kWide = 256, kTokens = 5 * 128;
  // Blocks 1 and 3 each have the best key in one half, and block 2 the best in all. Only the second
  // KV head has those keys, and a value tells its block.
  std::vector<float> rows(size_t{kTokens} * 8 * kWide);
  const auto at = [&](int token, int head, int channel) -> float& {
    return rows[(token * 8 + head) * kWide + channel];
  };
  for (const auto& [block, low, high] :
       {std::tuple(1, 6.0F, 0.0F), {2, 4.0F, 4.0F}, {3, 0.0F, 6.0F}}) {
    at(block * 128 + 7, 5, 3) = low;
    at(block * 128 + 7, 5, 200) = high;
    at(block * 128 + 7, 7, 0) = static_cast<float>(block);
  }
  at(kTokens - 1, 2, 3) = at(kTokens - 1, 3, 200) = at(kTokens - 1, 2, 200) =
      at(kTokens - 1, 3, 3) = 1;
  KvCache cache(device(), {1, 4, 2, kWide, kTokens, 1, kTokens}, {.sparse = 1});
  const Buffer all = to_device(device(), rows, kTokens);
  const Buffer y = device().allocate(DType::F32, kTokens, 4 * kWide);
  const auto heads = [&](int64_t first, int64_t count) {
    return all.tensor().slice_cols(first * kWide, count * kWide);
  };
  cache.advance(std::vector{kTokens});
  cache.attend({0, heads(0, 4), heads(4, 2), heads(6, 2), y, 1});
  const double weight = std::exp(8.0);
  EXPECT_NEAR(to_host(device(), y)[((kTokens - 1) * 4 + 2) * kWide], 2 * weight / (weight + 383),
              0.01);
}

TEST_P(Cache, TheLatestPassCanBeTakenBack) {
  KvCache cache(device(), kShape, kv_preset("affine8"));
  feed(cache, {run_of(0, 200), {}, {}});
  cache.truncate(0, 100);
  expect_near(feed(cache, {run_of(900, 40), {}, {}}), joined(run_of(0, 100), run_of(900, 40)),
              1e-2F);
  EXPECT_TRUE(refuses([&] { cache.truncate(0, 10); }, "can be cut to 0 tokens but not to 10"));
  EXPECT_EQ(cache.length(0), 140);
}

TEST_P(Cache, RefusalsChangeNothing) {
  KvCache cache(device(), kShape);
  EXPECT_TRUE(refuses([&] { cache.attend({}); }, "call advance first"));
  feed(cache, {run_of(0, 600), {}, {}});
  EXPECT_TRUE(refuses([&] { cache.attend({.layer = 2}); }, "no layer 2"));
  EXPECT_TRUE(refuses([&] { cache.attend({}); }, "q is missing"));
  EXPECT_TRUE(refuses([&] { cache.advance(std::vector{1, 1}); }, "2 counts for 3"));
  EXPECT_TRUE(refuses([&] { cache.advance(std::vector{1, -1, 1}); }, "cannot gain -1"));
  EXPECT_TRUE(refuses([&] { cache.advance(std::vector{425, 0, 0}); }, "context of 1024"));
  EXPECT_TRUE(refuses([&] { cache.advance(std::vector{1, 700, 0}); }, "not 701"));
  EXPECT_TRUE(refuses([&] { cache.reorder(std::vector{0, 3, 1}); }, "no sequence 3"));
  EXPECT_TRUE(refuses([&] { KvCache(device(), {.heads = 3, .kv_heads = 2}); }, "not a multiple"));
  expect_near(feed(cache, {{600}, {}, {}}), run_of(0, 601), kExact);
}

}  // namespace
}  // namespace packdot
