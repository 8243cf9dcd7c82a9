#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "packdot/device.h"
#include "support/refusal.h"

namespace packdot {
namespace {

using enum DType;

/// Each test starts from a valid op and breaks one thing at a time.
class OpChecks : public testing::Test {
 protected:
  Tensor tensor(int64_t rows, int64_t cols, DType type = F32) {
    return buffers_.emplace_back(device_.allocate(type, rows, cols));
  }
  Matrix matrix(int64_t rows, int64_t cols) {
    return device_.load(random_matrix(Format::Q8_0, rows, cols, 1));
  }
  Matrix mixed() {
    return device_.load(
        std::vector{random_matrix(Format::Q8_0, 3, 32, 1), random_matrix(Format::Q4_0, 3, 32, 1)});
  }
  Matrix stacked(int64_t rows, int experts) {
    const PackedMatrix all = random_matrix(Format::Q8_0, rows * experts, 32, 1);
    return device_.load({&all, 1}, {.experts = experts});
  }
  KvPages cache() { return {tensor(64, 8, F16), tensor(64, 8, F16), 2, 16}; }

  /// The message for `op` after `change`, or nothing if it is accepted.
  template <class T, class Change>
  std::string verdict(T op, Change change) {
    change(op);
    try {
      device_.describe(op);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  Device device_ = Device::open("reference");
  std::vector<Buffer> buffers_;
};

#define EXPECT_VERDICT(change, message) \
  EXPECT_EQ(verdict(valid, [&](auto& op) { change; }), message)

TEST_F(OpChecks, Tensors) {
  const SwiGlu valid = {tensor(3, 8), tensor(3, 4)};
  EXPECT_VERDICT(op.x = {}, "swiglu: x is missing");
  EXPECT_VERDICT(op.y.memory = nullptr, "swiglu: y is missing");
  EXPECT_VERDICT(op.x.type = I32, "swiglu: x must be f32, f16 or bf16, not i32");
  EXPECT_VERDICT(op.x.rows = -1, "swiglu: x is [-1, 8], but an extent must be 0 to 2147483647");
  EXPECT_VERDICT(op.y.stride = 3, "swiglu: y cannot have a stride of 3 with 4 columns");
  EXPECT_VERDICT(op.y.offset = -4, "swiglu: y has a negative offset, -4");
  EXPECT_VERDICT(op.x.cols = 7, "swiglu: x has 7 columns, which is not a positive multiple of 2");
  EXPECT_VERDICT(op.up = tensor(3, 4), "swiglu: up must be [3, 8], not [3, 4]");
  EXPECT_VERDICT((op.x.cols = 4, op.up = op.y), "swiglu: y overlaps up");
  EXPECT_VERDICT(op.activation = Activation{3}, "swiglu: unknown activation 3");
  SwiGlu shifted = valid;
  shifted.y.offset = 2;
  EXPECT_TRUE(refuses([&] { device_.run(shifted); }, "not aligned to its 4-byte elements"));
}

TEST_F(OpChecks, OverlapIsJudgedByteByByte) {
  const Tensor wide = tensor(4, 12);
  const SwiGlu valid = {wide.slice_cols(0, 8), wide.slice_cols(8, 4)};
  EXPECT_VERDICT(op.y = wide.slice_cols(8, 4), "");
  EXPECT_VERDICT(op.y = wide.slice_cols(7, 4), "swiglu: y overlaps x");
  EXPECT_VERDICT(op.y.stride = 13, "swiglu: y overlaps x");
  EXPECT_VERDICT(op.y.stride = 24, "");
}

TEST_F(OpChecks, Linear) {
  const Linear valid = {tensor(2, 32), matrix(6, 32), tensor(2, 6)};
  const Device other = Device::open("reference");
  EXPECT_VERDICT(op.weights = {}, "linear: weights is missing");
  EXPECT_VERDICT(op.weights = other.load(random_matrix(Format::F16, 6, 32, 1)),
                 "linear: weights was loaded on another device");
  EXPECT_VERDICT(op.x = tensor(2, 64), "linear: x must be [2, 32], not [2, 64]");
  EXPECT_VERDICT(op.y = tensor(3, 6), "linear: y must be [2, 6], not [3, 6]");
  EXPECT_VERDICT(op.y = op.x.slice_cols(0, 6), "linear: y overlaps x");
  EXPECT_VERDICT(op.norm.weight = tensor(1, 16),
                 "linear: norm.weight must be [1, 32], not [1, 16]");
  EXPECT_VERDICT((op.norm = {tensor(1, 32), -1}),
                 "linear: eps must be finite and at least 0, not -1");
  EXPECT_VERDICT(op.bias = tensor(1, 3), "linear: bias must be [1, 6], not [1, 3]");
  EXPECT_VERDICT(op.gate = tensor(2, 6), "linear: gate must be [1, 6], not [2, 6]");
  EXPECT_VERDICT(op.gate = op.y.slice_rows(1, 1), "linear: y overlaps gate");
  EXPECT_VERDICT(op.activation = Activation{3}, "linear: unknown activation 3");
  EXPECT_VERDICT(op.residual = op.y, "");
  EXPECT_VERDICT((op.residual = op.y).type = F16, "linear: y overlaps residual");
  EXPECT_VERDICT(op.swiglu = true, "linear: y must be [2, 3], not [2, 6]");
  EXPECT_VERDICT((op.swiglu = true, op.weights = matrix(5, 32)),
                 "linear: swiglu needs an even number of weight rows, not 5");
  EXPECT_VERDICT((op.swiglu = true, op.weights = mixed()),
                 "linear: swiglu needs weights of one layout, not 2");
}

TEST_F(OpChecks, RowOps) {
  {
    const RmsNorm valid = {tensor(2, 8), tensor(2, 8), {tensor(1, 4)}};
    EXPECT_VERDICT(op.y = op.x, "");
    EXPECT_VERDICT(op.norm = {}, "rms_norm: norm.weight is missing");
    EXPECT_VERDICT(op.norm.weight.cols = 3,
                   "rms_norm: x has 8 columns, which is not a positive multiple of 3");
    EXPECT_VERDICT(op.norm.weight = tensor(3, 4),
                   "rms_norm: x has 8 columns, which is not a positive multiple of 12");
    EXPECT_VERDICT(op.norm.weight.rows = 0,
                   "rms_norm: x has 8 columns, which is not a positive multiple of 0");
  }
  {
    const SoftCap valid = {tensor(2, 8), tensor(2, 8), 30};
    EXPECT_VERDICT(op.y = op.x, "");
    EXPECT_VERDICT(op.cap = 0, "soft_cap: cap must be positive, not 0");
    EXPECT_VERDICT(op.cap = INFINITY, "soft_cap: cap must be positive, not inf");
  }
  {
    const Embed valid = {matrix(6, 32), tensor(1, 2, I32), tensor(2, 32)};
    EXPECT_VERDICT(op.ids.type = F32, "embed: ids must be i32, not f32");
    EXPECT_VERDICT(op.ids.cols = 1, "embed: y must be [1, 32], not [2, 32]");
    EXPECT_VERDICT(op.table = mixed(), "embed: table must have one layout, not 2");
  }
  {
    const GatherRows valid = {tensor(5, 4), tensor(1, 2, I32), tensor(2, 4)};
    EXPECT_VERDICT(op.y = op.x.slice_rows(3, 2), "gather_rows: y overlaps x");
  }
  const Argmax valid = {tensor(2, 4), tensor(1, 2, I32)};
  EXPECT_VERDICT(op.x.cols = 0, "argmax: x has 0 columns");
  EXPECT_VERDICT(op.indices = tensor(2, 1, I32), "argmax: indices must be [1, 2], not [2, 1]");
}

TEST_F(OpChecks, QkNormRope) {
  const QkNormRope valid = {tensor(2, 16), tensor(2, 8), tensor(1, 2, I32), tensor(1, 4)};
  EXPECT_VERDICT(op.k = op.q, "qk_norm_rope: k overlaps q");
  EXPECT_VERDICT(op.k = {}, "");
  EXPECT_VERDICT(op.k.memory = nullptr, "qk_norm_rope: k is missing");
  EXPECT_VERDICT(op.frequencies.type = F16, "qk_norm_rope: frequencies must be f32, not f16");
  EXPECT_VERDICT(op.frequencies = tensor(1, 289),
                 "qk_norm_rope: the head size must be 1 to 576, not 578");
  EXPECT_VERDICT(op.k.cols = 4,
                 "qk_norm_rope: k has 4 columns, which is not a positive multiple of 8");
  EXPECT_VERDICT(op.magnitude = INFINITY, "qk_norm_rope: magnitude must be finite, not inf");
  EXPECT_VERDICT(op.q_norm.weight = tensor(1, 16),
                 "qk_norm_rope: q_norm.weight must be [1, 8], not [1, 16]");
}

TEST_F(OpChecks, KvAppend) {
  const KvAppend valid = {tensor(2, 16), tensor(2, 16), tensor(1, 2, I32), cache()};
  EXPECT_VERDICT(op.v.cols = 8, "kv_append: v must be [2, 16], not [2, 8]");
  EXPECT_VERDICT(op.cache.values = op.cache.keys,
                 "kv_append: v must be k, since the cache's values are its keys");
  EXPECT_VERDICT((op.cache.values = op.cache.keys, op.v = op.k), "");
  EXPECT_VERDICT((op.cache.values = op.cache.keys).offset += 16,
                 "kv_append: cache.values overlaps cache.keys");
  EXPECT_VERDICT(op.cache.keys.type = BF16, "kv_append: cache.keys must be f16, not bf16");
  EXPECT_VERDICT(op.cache.kv_heads = 0, "kv_append: cache.kv_heads must be positive, not 0");
  EXPECT_VERDICT(op.cache.page_tokens = 24,
                 "kv_append: cache.page_tokens must be a power of two from 16, not 24");
  EXPECT_VERDICT(
      op.cache.page_tokens = 64,
      "kv_append: cache.keys has 64 rows, which is not a positive multiple of a page's 128");
  EXPECT_VERDICT(
      op.cache.values.stride = 9,
      "kv_append: the cache must be contiguous, but its 8 columns have strides of 8 and 9");
}

TEST_F(OpChecks, Attention) {
  const Attention valid = {tensor(3, 32),     cache(),           tensor(2, 2, I32),
                           tensor(1, 3, I32), tensor(1, 2, I32), tensor(3, 32)};
  EXPECT_VERDICT(op.q.cols = 24, "attention: 3 heads are not a multiple of 2 KV heads");
  EXPECT_VERDICT(op.y = op.q, "attention: y overlaps q");
  EXPECT_VERDICT(op.query_starts.cols = 2, "attention: query_starts must be [1, 3], not [1, 2]");
  EXPECT_VERDICT(op.page_table.cols = 0, "attention: page_table is [2, 0], which is empty");
  EXPECT_VERDICT(op.lse = tensor(3, 2), "attention: lse must be [3, 4], not [3, 2]");
  EXPECT_VERDICT(op.scale = INFINITY, "attention: scale must be finite, not inf");
  EXPECT_VERDICT(op.sinks = tensor(1, 2), "attention: sinks must be [1, 4], not [1, 2]");
  EXPECT_VERDICT((op.sinks = tensor(1, 4), op.lse = tensor(3, 4)),
                 "attention: sinks and lse exclude each other");
  EXPECT_VERDICT(op.mask = tensor(3, 1, I32), "attention: mask must be [3, 2], not [3, 1]");
  EXPECT_VERDICT((op.mask = tensor(3, 2, I32), op.window = 5),
                 "attention: a mask needs page_table, and takes no window or lists");
  EXPECT_VERDICT(op.cache.keys = op.cache.values = tensor(64, 584, F16),
                 "attention: the head size must be 1 to 576, not 584");
}

TEST_F(OpChecks, KvAppendWithItsRope) {
  KvAppend valid = {tensor(2, 16), tensor(2, 16), tensor(1, 2, I32), cache()};
  valid.rope = {tensor(2, 32), valid.k, tensor(2, 2, I32), tensor(1, 4)};
  EXPECT_VERDICT(op.rope->k = tensor(2, 16), "kv_append: rope.k must be k");
  EXPECT_VERDICT(op.rope->frequencies.cols = 8,
                 "kv_append: rope turns heads of 16, but the cache has heads of 8");
  EXPECT_VERDICT(op.rope->magnitude = NAN, "kv_append: rope: magnitude must be finite, not nan");
  EXPECT_VERDICT(op.v = op.k, "kv_append: k overlaps v");
  EXPECT_VERDICT(op.v = op.rope->q.slice_cols(0, 16), "kv_append: rope.q overlaps v");
}

TEST_F(OpChecks, DecodeStep) {
  Attention valid = {tensor(2, 32),     cache(),           tensor(2, 2, I32),
                     tensor(1, 3, I32), tensor(1, 2, I32), tensor(2, 32)};
  const Tensor k = tensor(2, 16);
  valid.step = {{valid.q, k, tensor(1, 2, I32), tensor(1, 4)},
                {k, tensor(2, 16), tensor(1, 2, I32), valid.cache}};
  EXPECT_VERDICT(op.q = tensor(2, 32), "attention: step.rope.q must be q");
  EXPECT_VERDICT(op.step->rope.k = tensor(2, 16), "attention: step.rope.k must be step.append.k");
  EXPECT_VERDICT(op.cache = cache(), "attention: step.append.cache must be cache");
  EXPECT_VERDICT(op.step->rope.frequencies.cols = 8,
                 "attention: step.rope turns heads of 16, but the cache has heads of 8");
  EXPECT_VERDICT(op.step->append.rope = op.step->rope,
                 "attention: step.append takes no rope of its own");
  EXPECT_VERDICT(op.step->most_tokens = 0, "attention: step.most_tokens must be at least 1, not 0");
  EXPECT_VERDICT(op.step->append.slots.cols = 1,
                 "attention: step.append: slots must be [1, 2], not [1, 1]");
  EXPECT_VERDICT(op.step->append.v = op.y.slice_cols(0, 16), "attention: y overlaps step.append.v");
  EXPECT_VERDICT(op.step->value_norm.weight = tensor(1, 16),
                 "attention: step.value_norm must be [1, 8], not [1, 16]");
  valid.step->value_norm.weight = tensor(1, 8);
  EXPECT_VERDICT(op.step->append.v = k, "attention: step.append.v overlaps step.append.k");
  EXPECT_VERDICT(op.step->append.v = op.q.slice_cols(0, 16), "attention: step.append.v overlaps q");
}

TEST_F(OpChecks, Prologue) {
  const Linear valid = {.x = tensor(3, 32),
                        .weights = device_.load(random_matrix(Format::Q4_ZP, 5, 32, 1)),
                        .y = tensor(3, 5),
                        .modulation = {tensor(1, 32), tensor(1, 32)},
                        .activations = Activations::Int8Rows,
                        .rotation = 32};
  EXPECT_VERDICT(op.rotation = 0, "");
  EXPECT_VERDICT(op.modulation.shift = {}, "linear: modulation.shift is missing");
  EXPECT_VERDICT(op.norm.weight = tensor(1, 32), "linear: modulation takes the place of norm");
  EXPECT_VERDICT(op.rotation = 12,
                 "linear: rotation must be 0 or a power of two up to 1024, not 12");
  EXPECT_VERDICT(op.rotation = 64,
                 "linear: x has 32 columns, which is not a positive multiple of 64");
  EXPECT_VERDICT(op.weights = matrix(5, 32),
                 "linear: only q4_zp and q4_zp_t weights offer a choice of activations, not int8");
}

TEST_F(OpChecks, Convolution) {
  PackedMatrix taps = random_matrix(Format::F32, 5, 36, 1);
  const Convolution valid = {tensor(6, 4), 3, device_.load(taps), tensor(6, 5)};
  EXPECT_VERDICT(op.width = 2, "");
  EXPECT_VERDICT(op.width = 4, "convolution: 6 pixels are not whole rows of width 4");
  EXPECT_VERDICT(op.width = 0, "convolution: 6 pixels are not whole rows of width 0");
  EXPECT_VERDICT(op.weights = {}, "convolution: weights is missing");
  EXPECT_VERDICT(op.x.cols = 3,
                 "convolution: for 3 channels, weights must have 3 or 27 columns, not 36");
  EXPECT_VERDICT(op.upsample = true, "convolution: y must be [24, 5], not [6, 5]");
  EXPECT_VERDICT(op.factors = tensor(1, 4), "convolution: factors must be [2, 4], not [1, 4]");
  taps.multiplier = 2;
  for (const Matrix& unfit : {matrix(5, 32), device_.load(taps)}) {
    EXPECT_VERDICT(
        op.weights = unfit,
        "convolution: weights must be f32, f16 or bf16 throughout, without a multiplier");
  }
}

TEST_F(OpChecks, GroupNormFactors) {
  const GroupNormFactors valid = {tensor(6, 8), tensor(1, 8), tensor(1, 8), tensor(2, 8), 4};
  EXPECT_VERDICT(op.groups = 8, "");
  EXPECT_VERDICT(op.groups = 0,
                 "group_norm_factors: x has 8 columns, which is not a positive multiple of 0");
  EXPECT_VERDICT(op.x.rows = 0, "group_norm_factors: x has no pixels");
}

TEST_F(OpChecks, RouteAndExperts) {
  const Route route = {tensor(2, 32), tensor(4, 32), tensor(2, 3, I32), tensor(2, 3)};
  const Experts valid = {.x = route.x,
                         .gate_up = stacked(64, 4),
                         .down = stacked(32, 4),
                         .experts = route.experts,
                         .shares = route.shares,
                         .y = tensor(2, 32),
                         .route = route};
  EXPECT_VERDICT(op.y = op.residual = op.x, "");
  EXPECT_VERDICT(op.down = matrix(128, 32),
                 "experts: gate_up and down must be loaded as equally many experts, not 4 and 0");
  EXPECT_VERDICT(op.gate_up = stacked(32, 4),
                 "experts: an expert has 32 rows in gate_up, which is not twice down's 32 columns");
  EXPECT_VERDICT(op.route->weights = tensor(5, 32),
                 "experts: route chooses among 5 experts, not 4");
  EXPECT_VERDICT(op.route->weights = tensor(2, 32),
                 "experts: a token must have 1 to 2 experts, not 3");
  EXPECT_VERDICT(op.route->x = tensor(2, 32),
                 "experts: route must have the op's x, norm, experts and shares");
  EXPECT_VERDICT(op.route->choice_bias = tensor(1, 4),
                 "experts: only sigmoid scoring takes a choice_bias");
  EXPECT_VERDICT(op.norm.weight = tensor(1, 32),
                 "experts: route must have the op's x, norm, experts and shares");
  EXPECT_VERDICT((op.norm.weight = tensor(1, 32), op.route->norm.weight = tensor(1, 32)), "");
  EXPECT_VERDICT(op.route->expert_scales = tensor(1, 3),
                 "experts: expert_scales must be [1, 4], not [1, 3]");
  EXPECT_VERDICT(op.gate_up_bias = tensor(4, 32),
                 "experts: gate_up_bias must be [4, 64], not [4, 32]");
  EXPECT_VERDICT(op.down_bias = tensor(4, 32, BF16), "experts: down_bias must be f32, not bf16");
  EXPECT_VERDICT(op.activation = Activation{3}, "experts: unknown activation 3");
  EXPECT_TRUE(refuses(
      [&] {
        device_.run(Linear{valid.x, valid.down, tensor(2, 128)});
      },
      "weights was loaded as experts"));
  const PackedMatrix odd = random_matrix(Format::Q8_0, 7, 32, 1);
  EXPECT_TRUE(refuses(
      [&] {
        device_.load({&odd, 1}, {.experts = 2});
      },
      "7 rows cannot be divided among 2 experts"));
}

TEST_F(OpChecks, WideAttention) {
  const WideAttention valid = {tensor(2, 8), tensor(3, 8), tensor(3, 8), tensor(2, 8)};
  EXPECT_VERDICT(op.k.rows = 0, "wide_attention: there are no keys");
  EXPECT_VERDICT(op.v.type = F16, "wide_attention: v must be f32, not f16");
  EXPECT_VERDICT(op.q = tensor(2, 513), "wide_attention: the head size must be 1 to 512, not 513");
}

TEST_F(OpChecks, TransposedLinear) {
  const TransposedLinear valid = {tensor(2, 5), matrix(5, 32), tensor(2, 32)};
  EXPECT_VERDICT(op.weights = {}, "transposed_linear: weights is missing");
  EXPECT_VERDICT(op.weights = stacked(5, 3), "transposed_linear: weights was loaded as experts");
  EXPECT_VERDICT(op.x = tensor(2, 32), "transposed_linear: x must be [2, 5], not [2, 32]");
  EXPECT_VERDICT(op.y = tensor(2, 5), "transposed_linear: y must be [2, 32], not [2, 5]");
  EXPECT_VERDICT(op.x = op.y.slice_cols(0, 5), "transposed_linear: y overlaps x");
}

TEST_F(OpChecks, HeadLinear) {
  const HeadLinear valid = {tensor(6, 32), stacked(5, 3), tensor(6, 5)};
  EXPECT_VERDICT(op.weights = {}, "head_linear: weights is missing");
  EXPECT_VERDICT(op.weights = matrix(15, 32),
                 "head_linear: weights must be loaded as experts, and have one layout");
  EXPECT_VERDICT(op.x.rows = 4, "head_linear: x has 4 rows, which is not a multiple of 3 heads");
  EXPECT_VERDICT(op.y = tensor(6, 15), "head_linear: y must be [6, 5], not [6, 15]");
}

TEST_F(OpChecks, AddLora) {
  const AddLora valid = {tensor(2, 8),  tensor(2, 6),   tensor(1, 2, I32),
                         tensor(96, 8), tensor(18, 16), tensor(2, 6),
                         {4, 2}};
  EXPECT_VERDICT(op.parts[1] = 3,
                 "add_lora: parts must be positive, and add up to the product's 6 columns");
  EXPECT_VERDICT(op.parts.clear(), "add_lora: a must be [48, 8], not [96, 8]");
  EXPECT_VERDICT(op.b = tensor(18, 8), "add_lora: the rank must be a multiple of 16, not 8");
  EXPECT_VERDICT(op.x = tensor(2, 12), "add_lora: x has 12 columns, which is not a multiple of 8");
  EXPECT_VERDICT(op.swiglu = true, "add_lora: y must be [2, 3], not [2, 6]");
  EXPECT_VERDICT(op.y = op.product, "add_lora: y overlaps product");
}

TEST_F(OpChecks, ResidualOps) {
  {
    const NormAdd valid = {tensor(2, 8), {tensor(1, 8)}, tensor(2, 8), tensor(2, 8)};
    EXPECT_VERDICT(op.y = op.residual, "");
    EXPECT_VERDICT(op.y = op.x, "norm_add: y overlaps x");
    EXPECT_VERDICT(op.norm = {}, "norm_add: norm.weight is missing");
    EXPECT_VERDICT(op.z = tensor(2, 8), "norm_add: z, x_norm and z_norm come together");
    EXPECT_VERDICT(op.scale = NAN, "norm_add: scale must be finite, not nan");
  }
  {
    const MixStreams valid = {tensor(2, 8), tensor(2, 8), tensor(2, 4)};
    EXPECT_VERDICT(op.y.cols = 3,
                   "mix_streams: x has 8 columns, which is not a positive multiple of 3");
  }
  {
    const AddToStreams valid = {tensor(2, 4), tensor(2, 2), tensor(2, 8), tensor(2, 8)};
    EXPECT_VERDICT(op.y = op.residual, "");
    EXPECT_VERDICT(op.gates = tensor(2, 8), "add_to_streams: gates must be [2, 2], not [2, 8]");
    EXPECT_VERDICT(op.x.cols = 0,
                   "add_to_streams: y has 8 columns, which is not a positive multiple of 0");
  }
  const MatchStreams valid = {tensor(2, 8), tensor(2, 8), tensor(2, 2)};
  EXPECT_VERDICT(op.z.cols = 4, "match_streams: z must be [2, 8], not [2, 4]");
  EXPECT_VERDICT(op.y.cols = 0,
                 "match_streams: x has 8 columns, which is not a positive multiple of 0");
}

TEST_F(OpChecks, AnIndexOfFloats) {
  {
    const IndexScores valid = {tensor(3, 16),
                               tensor(256, 8, F16),
                               tensor(1, 2, I32),
                               {tensor(1, 2, I32), tensor(1, 2, I32), tensor(1, 2, I32)},
                               0,
                               tensor(4, 3)};
    EXPECT_VERDICT(op.keys.rows = 64,
                   "index_scores: keys has 64 rows, which is not a positive multiple of 128");
    EXPECT_VERDICT(op.keys = tensor(128, 264, F16),
                   "index_scores: the head size must be 1 to 256, not 264");
    EXPECT_VERDICT(op.pooled = 3, "index_scores: pooled must be 0, 1, 2, 4 or 8, not 3");
    EXPECT_VERDICT(op.y.rows = 3,
                   "index_scores: y has 3 rows, which is not a positive multiple of 2");
    EXPECT_VERDICT((op.y.rows = 3, op.pooled = 4), "");
  }
  const BlockMask valid = {tensor(2, 3, I32), tensor(1, 2, I32), 4, tensor(2, 2, I32)};
  EXPECT_VERDICT(op.block_tokens = 64,
                 "block_mask: block_tokens must be a power of two up to 32, not 64");
  EXPECT_VERDICT(op.block_tokens = 0,
                 "block_mask: block_tokens must be a power of two up to 32, not 0");
  EXPECT_VERDICT(op.valid.cols = 1, "block_mask: valid must be [1, 2], not [1, 1]");
}

TEST_F(OpChecks, CausalConvolution) {
  const CausalConvolution valid = {tensor(3, 8),  tensor(4, 8),      2,
                                   tensor(3, 8),  tensor(3, 8),      tensor(1, 2, I32),
                                   tensor(2, 48), tensor(1, 1, I32), tensor(1, 1, I32)};
  EXPECT_VERDICT(op.y = op.residual, "");
  EXPECT_VERDICT(op.y = op.residual = op.x, "causal_convolution: y overlaps x");
  EXPECT_VERDICT(op.dilation = 1, "causal_convolution: states must be [2, 24], not [2, 48]");
  EXPECT_VERDICT(
      op.dilation = 342,
      "causal_convolution: 4 taps at a dilation of 342 must reach back 1 to 1024 tokens");
  EXPECT_VERDICT(op.taps.rows = 1,
                 "causal_convolution: 1 taps at a dilation of 2 must reach back 1 to 1024 tokens");
  EXPECT_VERDICT(op.snapshots = op.sources, "causal_convolution: snapshot_tokens is missing");
}

}  // namespace
}  // namespace packdot
