// Each C op gives the bits of the C++ op that it stands for, which tests/ops checks.
#include <functional>
#include <random>
#include <vector>

#include "capi/calls.h"
#include "core/floats.h"
#include "packdot/kv_cache.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;

packdot_tensor c(const Tensor& t) {
  return {t.memory, static_cast<int32_t>(t.type), t.rows, t.cols, t.stride, t.offset};
}

class COps : public OnEveryDevice {
 protected:
  void SetUp() override {
    OnEveryDevice::SetUp();
    if (IsSkipped()) return;
    c_device_ = made(packdot_device_free, packdot_device_open, GetParam().name.c_str(), nullptr);
  }

  Tensor filled(DType type, int64_t rows, int64_t cols, const void* bytes) {
    const auto& buffer =
        buffers_.emplace_back(made(packdot_buffer_free, packdot_buffer_new, c_device_.get(),
                                   static_cast<int>(type), rows, cols));
    const packdot_tensor t = packdot_buffer_tensor(buffer.get());
    EXPECT_TRUE(succeeds(packdot_upload(c_device_.get(), t, bytes, rows * cols * size_of(type))));
    packdot_synchronize(c_device_.get());
    return {t.data, type, rows, cols};
  }

  Tensor zeros(DType type, int64_t rows, int64_t cols) {
    return filled(type, rows, cols, std::vector<float>(rows * cols).data());
  }

  Tensor random(int64_t rows, int64_t cols, DType type = F32) {
    std::vector<std::byte> bytes(rows * cols * size_of(type));
    for (int64_t i = 0; i < rows * cols; ++i) store_float(bytes.data(), type, i, normal_(random_));
    return filled(type, rows, cols, bytes.data());
  }

  Tensor indices(const std::vector<int32_t>& values, int64_t rows = 1) {
    return filled(I32, rows, std::ssize(values) / rows, values.data());
  }

  std::vector<uint8_t> bytes_of(const Tensor& t) {
    std::vector<uint8_t> bytes(t.rows * t.cols * size_of(t.type));
    EXPECT_TRUE(succeeds(packdot_download(c_device_.get(), c(t), bytes.data(), bytes.size())));
    return bytes;
  }

  /// Runs both from the same contents of `outputs`, the C one with a workspace of its own.
  template <class Args, class Handle = packdot_device>
  void expect_same(const std::vector<Tensor>& outputs, const std::function<void()>& in_cpp,
                   packdot_status (*in_c)(Handle*, const Args*, const packdot_launch*),
                   Handle* handle, Args args) {
    std::vector<std::vector<uint8_t>> before, expected;
    for (const Tensor& output : outputs) before.push_back(bytes_of(output));
    in_cpp();
    device().synchronize();
    for (size_t i = 0; i < outputs.size(); ++i) {
      expected.push_back(bytes_of(outputs[i]));
      ASSERT_NE(expected[i], before[i]) << i;
      device().upload(outputs[i], std::as_bytes(std::span(before[i])));
    }
    device().synchronize();
    args = sized(args);
    size_t needed = 1;
    auto launch = sized(packdot_launch{.measure = &needed});
    ASSERT_TRUE(succeeds(in_c(handle, &args, &launch)));
    ASSERT_EQ(bytes_of(outputs[0]), before[0]);
    launch =
        sized(packdot_launch{.workspace = zeros(U8, 1, needed).memory, .workspace_bytes = needed});
    ASSERT_TRUE(succeeds(in_c(handle, &args, &launch)));
    for (size_t i = 0; i < outputs.size(); ++i) EXPECT_EQ(bytes_of(outputs[i]), expected[i]) << i;
  }

  template <class Args>
  void expect_same(const std::vector<Tensor>& outputs, const Op& op,
                   packdot_status (*in_c)(packdot_device*, const Args*, const packdot_launch*),
                   std::type_identity_t<Args> args) {
    expect_same<Args>(
        outputs, [&] { device().run(op); }, in_c, c_device_.get(), args);
  }

  std::shared_ptr<packdot_device> c_device_;
  std::vector<std::shared_ptr<packdot_buffer>> buffers_;
  std::mt19937 random_;
  std::normal_distribution<float> normal_;
};
INSTANTIATE_TEST_SUITE_P(, COps, testing::ValuesIn(list_devices()), device_name);

TEST_P(COps, OnWeights) {
  const std::vector<float> values = dequantize(random_matrix(Format::F32, 24, 256, 1));
  const auto packed =
      made(packdot_packed_free, packdot_quantize, values.data(), 24, 256, "q4_k", nullptr);
  packdot_packed* const parts[] = {packed.get(), packed.get()};
  const auto matrix = made(packdot_matrix_free, packdot_matrix_load, c_device_.get(), parts, 2);
  const Matrix weights = device().load(std::vector(2, quantize(values, 24, 256, Format::Q4_K)));

  const Tensor x = random(3, 256), y = random(3, 24), norm = random(1, 256), bias = random(1, 48);
  const Tensor residual = random(3, 24), gate = random(1, 24);
  expect_same({y}, Linear{x, weights, y, {norm, 0.5F}, bias, true, residual, gate}, packdot_linear,
              {0, c(x), matrix.get(), c(y), c(norm), c(bias), c(residual), c(gate), 0.5F, true});
  auto gated =
      sized(packdot_linear_op{.x = c(x), .weights = matrix.get(), .y = c(y), .swiglu = true});
  for (const auto& [code, activation] : {std::pair(PACKDOT_GELU_TANH, Activation::GeluTanh),
                                         {PACKDOT_CLAMPED, Activation::Clamped}}) {
    gated.activation = code;
    expect_same(
        {y}, Linear{.x = x, .weights = weights, .y = y, .swiglu = true, .activation = activation},
        packdot_linear, gated);
  }
  gated.activation = 256;
  EXPECT_TRUE(fails(packdot_linear(c_device_.get(), &gated, nullptr), PACKDOT_INVALID_ARGUMENT,
                    "unknown activation 256"));
  // The struct of a program that was compiled before it had that field.
  gated.size = offsetof(packdot_linear_op, activation);
  EXPECT_TRUE(succeeds(packdot_linear(c_device_.get(), &gated, nullptr)));

  if (!GetParam().name.starts_with("webgpu")) {
    const Tensor gradient = random(3, 48);
    expect_same({x}, TransposedLinear{gradient, weights, x}, packdot_transposed_linear,
                {0, c(gradient), matrix.get(), c(x)});
  }

  const Tensor ids = indices({47, 0, 5});
  expect_same({x}, Embed{weights, ids, x}, packdot_embed, {0, matrix.get(), c(ids), c(x)});
  expect_same({y}, RmsNorm{residual, y, {gate}}, packdot_rms_norm, {0, c(residual), c(y), c(gate)});
  expect_same({ids}, Argmax{x, ids}, packdot_argmax, {0, c(x), c(ids)});

  const auto wrong = sized(packdot_linear_op{.x = c(y), .weights = matrix.get(), .y = c(x)});
  EXPECT_TRUE(fails(packdot_linear(c_device_.get(), &wrong, nullptr), PACKDOT_ERROR, "x must be"));
  EXPECT_TRUE(fails(packdot_linear(c_device_.get(), nullptr, nullptr), PACKDOT_INVALID_ARGUMENT,
                    "op is null"));
}

TEST_P(COps, OnExperts) {
  constexpr int kExperts = 4;
  const auto load = [&](int64_t rows, int64_t cols) {
    const std::vector<float> values = dequantize(random_matrix(Format::F32, rows, cols, 1));
    const auto packed =
        made(packdot_packed_free, packdot_quantize, values.data(), rows, cols, "q8_0", nullptr);
    packdot_packed* const part = packed.get();
    const auto options = sized(packdot_load_options{.experts = kExperts});
    return std::pair(
        device().load(std::vector{quantize(values, rows, cols, Format::Q8_0)},
                      {.experts = kExperts}),
        made(packdot_matrix_free, packdot_matrix_load_with, c_device_.get(), &part, 1, &options));
  };
  const auto [gate_up, c_gate_up] = load(kExperts * 64, 128);
  const auto [down, c_down] = load(kExperts * 48, 32);
  const Tensor x = random(3, 128), norm = random(1, 128), router = random(kExperts, 128);
  const Tensor bias = random(1, kExperts), choice_bias = random(1, kExperts);
  const Tensor chosen = zeros(I32, 3, 2), shares = zeros(F32, 3, 2);
  const Tensor y = random(3, 48), residual = random(3, 48);

  expect_same({shares, chosen},
              Route{x,
                    router,
                    chosen,
                    shares,
                    {norm, 0.5F},
                    bias,
                    Scoring::Sigmoid,
                    choice_bias,
                    false,
                    2.5F},
              packdot_route,
              {0, c(x), c(router), c(chosen), c(shares), c(norm), c(bias), c(choice_bias), 0.5F,
               2.5F, true, true});
  expect_same({y}, Experts{x, gate_up, down, chosen, shares, y, {norm, 0.5F}, residual},
              packdot_experts,
              {0, c(x), c_gate_up.get(), c_down.get(), c(chosen), c(shares), c(y), c(norm),
               c(residual), nullptr, 0.5F});
  const auto route = sized(packdot_route_op{0, c(x), c(router), c(chosen), c(shares)});
  expect_same(
      {y, shares},
      Experts{x, gate_up, down, chosen, shares, y, {}, {}, Route{x, router, chosen, shares}},
      packdot_experts,
      {0, c(x), c_gate_up.get(), c_down.get(), c(chosen), c(shares), c(y), {}, {}, &route});

  Experts biased = {.x = x,
                    .gate_up = gate_up,
                    .down = down,
                    .experts = chosen,
                    .shares = shares,
                    .y = y,
                    .route = Route{x, router, chosen, shares},
                    .activation = Activation::Clamped,
                    .gate_up_bias = random(kExperts, 64),
                    .down_bias = random(kExperts, 48)};
  biased.route->expert_scales = random(1, kExperts);
  packdot_route_op scaled = route;
  scaled.expert_scales = c(biased.route->expert_scales);
  expect_same({y, shares}, biased, packdot_experts,
              {.x = c(x),
               .gate_up = c_gate_up.get(),
               .down = c_down.get(),
               .experts = c(chosen),
               .shares = c(shares),
               .y = c(y),
               .route = &scaled,
               .gate_up_bias = c(biased.gate_up_bias),
               .down_bias = c(biased.down_bias),
               .activation = PACKDOT_CLAMPED});

  const auto lacking = sized(packdot_experts_op{.gate_up = c_gate_up.get()});
  EXPECT_TRUE(fails(packdot_experts(c_device_.get(), &lacking, nullptr), PACKDOT_INVALID_ARGUMENT,
                    "op.down is null"));
}

TEST_P(COps, OnStates) {
  const Tensor qkv = random(3, 128), z = random(3, 64), b = random(3, 4), a = random(3, 4);
  const Tensor taps = random(4, 128), a_bias = random(1, 4), norm = random(1, 16);
  const Tensor rates = filled(F32, 1, 4, std::vector{-1.0F, -0.5F, -0.1F, 0.0F}.data());
  const Tensor y = zeros(F32, 3, 64), states = random(3, delta_state_floats(4, 16));
  const Tensor starts = indices({0, 3}), zero = indices({0}), one = indices({1}),
               two = indices({2});
  expect_same({y, states},
              DeltaNet{qkv,
                       z,
                       b,
                       a,
                       taps,
                       rates,
                       a_bias,
                       {norm, 0.5F},
                       HeadOrder::Tiled,
                       y,
                       starts,
                       states,
                       zero,
                       one,
                       two,
                       one},
              packdot_delta_net,
              {0, c(qkv), c(z), c(b), c(a), c(taps), c(rates), c(a_bias), c(norm), c(y), c(starts),
               c(states), c(zero), c(one), c(two), c(one), 0.5F, true});
}

TEST_P(COps, OnPages) {
  const Tensor q = random(2, 128), k = random(2, 64), v = random(2, 64);
  const Tensor positions = indices({9, 70}), frequencies = random(1, 32), norm = random(1, 64);
  expect_same({q, k}, QkNormRope{q, k, positions, frequencies, 2.0F, RopePairing::Adjacent, {norm}},
              packdot_rope,
              {.q = c(q),
               .k = c(k),
               .positions = c(positions),
               .frequencies = c(frequencies),
               .q_norm = c(norm),
               .magnitude = 2.0F,
               .adjacent = true});

  size_t bytes[2];
  ASSERT_TRUE(succeeds(packdot_page_bytes("affine4", 64, 64, &bytes[0])));
  ASSERT_TRUE(succeeds(packdot_page_bytes("affine8", 64, 64, &bytes[1])));
  const KvPages cache = {random(128, 64, F16), random(128, 64, F16)};
  const PackedPages packed = {zeros(U8, 1, bytes[0]), zeros(U8, 1, bytes[1]),
                              parse_page_format("affine4"), parse_page_format("affine8")};
  const auto pages = sized(packdot_pages{0, c(cache.keys), c(cache.values), 1, 0, c(packed.keys),
                                         c(packed.values), "affine4", "affine8"});
  expect_same({cache.keys, cache.values}, KvAppend{k, v, positions, cache}, packdot_kv_append,
              {0, &pages, c(k), c(v), c(positions)});
  const Tensor one = indices({1}), zero = indices({0});
  expect_same({packed.keys, packed.values}, KvCompress{cache, packed, one, zero},
              packdot_kv_compress, {0, &pages, c(one), c(zero)});

  const Tensor y = random(2, 128), lse = random(2, 2), starts = indices({0, 2}),
               lengths = indices({100});
  const Tensor table = indices({-1, 0}), packed_table = indices({0, -1});
  expect_same({y, lse},
              Attention{q, cache, table, starts, lengths, y, lse, 0.3F, true, packed, packed_table},
              packdot_attention,
              {.pages = &pages,
               .q = c(q),
               .y = c(y),
               .lse = c(lse),
               .query_starts = c(starts),
               .page_table = c(table),
               .lengths = c(lengths),
               .packed_table = c(packed_table),
               .scale = 0.3F,
               .causal = true});

  const Tensor both = indices({1, 0});
  const auto exact = sized(packdot_pages{0, c(cache.keys), c(cache.values), 1});
  auto windowed = sized(packdot_attention_op{.pages = &exact,
                                             .q = c(q),
                                             .y = c(y),
                                             .query_starts = c(starts),
                                             .page_table = c(both),
                                             .lengths = c(lengths),
                                             .causal = true,
                                             .window = 7});
  Attention attention = {q, cache, both, starts, lengths, y};
  attention.window = 7;
  expect_same({y}, attention, packdot_attention, windowed);

  attention.sinks = random(1, 2);
  windowed.sinks = c(attention.sinks);
  expect_same({y}, attention, packdot_attention, windowed);

  attention.window = windowed.window = 0;
  attention.mask = indices({5, 0, -1, 1, 0, 6, 0, -1}, 2);
  windowed.mask = c(attention.mask);
  if (GetParam().name.starts_with("webgpu")) {
    EXPECT_TRUE(
        fails(packdot_attention(c_device_.get(), &windowed, nullptr), PACKDOT_ERROR, "a mask"));
  } else {
    expect_same({y}, attention, packdot_attention, windowed);
  }
}

TEST_P(COps, TheIndexersSteps) {
  const IndexFormat format = {Fp4Format::Mxfp4};
  const Tensor x = random(2, 128), k = random(2, 128), slots = indices({3, 130});
  const IndexVectors q = {zeros(U8, 2, 64), zeros(U8, 2, 4)};
  const IndexPages pool = {{zeros(U8, 256, 64), zeros(U8, 256, 4)}};
  const auto c_q = sized(packdot_index{0, c(q.codes), c(q.scales), "mxfp4"});
  const auto c_pool = sized(packdot_index{0, c(pool.keys.codes), c(pool.keys.scales), "mxfp4"});
  expect_same({q.codes, q.scales}, IndexQuantize{x, q, format}, packdot_index_quantize,
              {0, c(x), &c_q});
  expect_same({pool.keys.codes}, IndexAppend{k, slots, pool, format}, packdot_index_quantize,
              {0, c(k), &c_pool, c(slots)});
  const Tensor reordered = zeros(U8, 1, 512);
  expect_same({reordered},
              ReorderScales{q.scales, reordered, {Fp4Format::Mxfp4, ScaleLayout::Preordered}},
              packdot_reorder_scales, {0, c(q.scales), c(reordered), "mxfp4", "preordered_mma"});

  const Tensor starts = indices({0, 2}), offsets = indices({127}), scores = random(2, 2),
               valid = zeros(I32, 1, 2);
  const RaggedPages ragged = {indices({0, 200}), indices({0, 2}), indices({1, 0})};
  expect_same({scores, valid},
              BlockScores{q, pool, format, starts, ragged, scores, true, offsets, valid},
              packdot_block_scores,
              {0, &c_q, &c_pool, c(starts), c(ragged.key_starts), c(ragged.page_starts),
               c(ragged.pages), c(offsets), c(scores), c(valid), true});
  const IndexPages joined = {.joined = zeros(U8, 2, 128 * 68)};
  const auto c_joined = sized(packdot_index{.format = "mxfp4", .joined = c(joined.joined)});
  expect_same({joined.joined}, IndexAppend{k, slots, joined, format}, packdot_index_quantize,
              {0, c(k), &c_joined, c(slots)});
  const IndexVectors fp8 = {.codes = zeros(U8, 2, 128), .fp8 = true};
  const auto c_fp8 = sized(packdot_index{.codes = c(fp8.codes), .fp8 = true});
  const Tensor of_fp8 = random(2, 2);
  expect_same({of_fp8}, BlockScores{fp8, joined, format, starts, ragged, of_fp8},
              packdot_block_scores,
              {0,
               &c_fp8,
               &c_joined,
               c(starts),
               c(ragged.key_starts),
               c(ragged.page_starts),
               c(ragged.pages),
               {},
               c(of_fp8)});
  const Tensor blocks = zeros(I32, 2, 1);
  expect_same({blocks}, TopBlocks{scores, 1, valid, 0, 1, blocks}, packdot_top_blocks,
              {.scores = c(scores), .valid = c(valid), .y = c(blocks), .force_end = 1});

  const KvPages cache = {random(256, 128, F16), random(256, 128, F16), 1, 128};
  const auto pages = sized(packdot_pages{0, c(cache.keys), c(cache.values), 1, 128});
  const Tensor y = random(2, 128);
  expect_same({y},
              Attention{.q = x,
                        .cache = cache,
                        .query_starts = starts,
                        .y = y,
                        .selected = blocks,
                        .ragged = ragged,
                        .query_offsets = offsets},
              packdot_attention,
              {.pages = &pages,
               .q = c(x),
               .y = c(y),
               .query_starts = c(starts),
               .key_starts = c(ragged.key_starts),
               .page_starts = c(ragged.page_starts),
               .page_list = c(ragged.pages),
               .query_offsets = c(offsets),
               .selected = c(blocks),
               .causal = true});
}

TEST_P(COps, TheCache) {
  KvCache expected(
      device(), {.layers = 2, .heads = 2, .kv_heads = 1, .head_size = 64, .sequences = 2},
      {.keys = parse_page_format("affine8"), .values = parse_page_format("affine4"), .sink = 64});
  const int32_t sink = 64;
  const auto kv = sized(packdot_kv_options{.preset = "affine4", .keys = "affine8", .sink = &sink});
  const auto options = sized(packdot_cache_options{
      .kv = &kv, .layers = 2, .heads = 2, .kv_heads = 1, .head_size = 64, .sequences = 2});
  const auto cache = made(packdot_cache_free, packdot_cache_new, c_device_.get(), &options);
  const auto pass = [&](const std::vector<int32_t>& counts) {
    expected.advance(counts);
    ASSERT_TRUE(succeeds(packdot_cache_advance(cache.get(), counts.data(), 2, nullptr)));
    const int rows = counts[0] + counts[1];
    const KvLayerPass layer = {
        1, random(rows, 128), random(rows, 64), random(rows, 64), random(rows, 128), 0.2F};
    expect_same(
        {layer.y}, [&] { expected.attend(layer); }, packdot_cache_attend, cache.get(),
        packdot_cache_op{0, c(layer.q), c(layer.k), c(layer.v), c(layer.y), 1, 0.2F});
  };
  pass({3, 200});
  const std::vector<int32_t> sources = {1, 1};
  expected.truncate(1, 150);
  expected.reorder(sources);
  ASSERT_TRUE(succeeds(packdot_cache_truncate(cache.get(), 1, 150)));
  ASSERT_TRUE(succeeds(packdot_cache_reorder(cache.get(), sources.data(), 2, nullptr)));
  pass({1, 2});
  int64_t length = 0;
  size_t bytes = 0;
  ASSERT_TRUE(succeeds(packdot_cache_length(cache.get(), 1, &length)));
  ASSERT_TRUE(succeeds(packdot_cache_bytes(cache.get(), &bytes)));
  EXPECT_EQ(length, 152);
  EXPECT_EQ(bytes, expected.bytes_in_use());
}

}  // namespace
}  // namespace packdot
