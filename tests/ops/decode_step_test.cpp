#include <gtest/gtest.h>

#include <cmath>

#include "ops/attention_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;

PACKDOT_DEVICE_SUITE(DecodeStepOp);

/// A batch whose sequences still lack the tokens of their queries. One of length 0 is padding.
class Step {
 public:
  Step(const AttentionCase& test, RopePairing pairing, bool norms, bool value_norm = false)
      : batch_(test), pairing_(pairing) {
    Random random(test.heads);
    const int64_t rows = batch_.q.rows;
    batch_.q = Array::random(random, test.in, rows, batch_.q.cols, -3, 3);
    // These sizes keep the new keys within ±1, as Bounds needs.
    k_ = Array::random(random, test.in, rows, int64_t{test.kv_heads} * test.size, -0.6, 0.6);
    v_ = Array::random(random, test.in, rows, k_.cols);
    if (norms) {
      q_norm_ = Array::random(random, F32, 1, test.size, 1, 2);
      k_norm_ = Array::random(random, F32, 1, test.size, 0.1, 0.3);
    }
    if (value_norm) draw_normed_values(random);
    frequencies_ =
        Array::of(F32, 1, test.size / 2, [](int64_t, int64_t j) { return std::pow(0.8, j); });
    positions_ = slots_ = Array::indices(std::vector<int32_t>(rows, -1));
    for (int64_t s = 0, m = 0; s < std::ssize(test.sequences); ++s) {
      const auto [queries, length] = test.sequences[s];
      for (int position = length - queries; position < length; ++position, ++m) {
        positions_.at(0, m) = position;
        const double page = position < 0 ? -1 : batch_.table.at(s, position / test.page_tokens);
        if (page >= 0) slots_.at(0, m) = page * test.page_tokens + position % test.page_tokens;
      }
    }
  }

  void expect_on(const Device& device) const {
    const Bounds bounds(before_attention(), Precision::of(device));
    const auto build = [&](Stage& stage) -> std::vector<Op> {
      Attention op = batch_.stage_on(stage, bounds.y(), bounds.lse());
      const DecodeStep step = stage_step(stage, op);
      if (&stage.device() != &reference_device()) {
        op.step = step;
        return {op};
      }
      std::vector<Op> ops = apart(step);
      ops.emplace_back(op);
      return ops;
    };
    expect_matches_reference(device, build, batch_.test.refusals());
  }

 private:
  static constexpr float kValueEps = 0.5F;

  static std::vector<Op> apart(const DecodeStep& step) {
    const Tensor& v = step.append.v;
    if (!step.value_norm.weight) return {step.rope, step.append};
    return {step.rope, RmsNorm{v, v, step.value_norm}, step.append};
  }

  /// Their norm gives numbers of f16, which no device can round another way.
  void draw_normed_values(Random& random) {
    const int size = batch_.test.size;
    v_norm_ = Array::random(random, F32, 1, size, 0.8, 1.3);
    for (auto head = v_.values.begin(); head != v_.values.end(); head += size) {
      const Array normed = Array::random(random, F16, 1, size);
      double mean = 0;
      for (int d = 0; d < size; ++d) {
        head[d] = normed.values[d] / v_norm_.values[d];
        mean += head[d] * head[d] / size;
      }
      for (int d = 0; d < size; ++d) head[d] *= std::sqrt(kValueEps / (1 - mean));
    }
  }

  DecodeStep stage_step(Stage& stage, Attention& op) const {
    const auto anything = [](int64_t, int64_t) { return INFINITY; };
    const auto sine_error = [](int64_t, int64_t) { return 0x1p-19; };
    const Placing placing = batch_.test.placing;
    op.q = stage.out(batch_.q, placing, anything);
    op.cache.keys = stage.out(batch_.keys, Placing::Packed, sine_error);
    op.cache.values = batch_.test.latent ? op.cache.keys : stage.out(batch_.values);
    const Tensor k = stage.out(k_, placing, anything);
    const Tensor v = batch_.test.latent ? k
                     : v_norm_.cols > 0 ? stage.out(v_, placing, anything)
                                        : stage.in(v_, placing);
    return {{op.q,
             k,
             stage.in(positions_),
             stage.in(frequencies_),
             1.1F,
             pairing_,
             {stage.in(q_norm_)},
             {stage.in(k_norm_)}},
            {k, v, stage.in(slots_), op.cache},
            {stage.in(v_norm_), kValueEps},
            std::ranges::max(batch_.test.sequences, {}, &Span::queries).queries};
  }

  Batch before_attention() const {
    Stage stage(reference_device());
    Attention op = batch_.stage_on(stage, {}, {});
    const DecodeStep step = stage_step(stage, op);
    for (const Op& each : apart(step)) reference_device().run(each);
    Batch after = batch_;
    after.q = stage.read(op.q);
    after.keys = stage.read(op.cache.keys);
    after.values = stage.read(op.cache.values);
    return after;
  }

  Batch batch_;
  RopePairing pairing_;
  Array k_, v_, q_norm_, k_norm_, v_norm_, frequencies_, positions_, slots_;
};

TEST_P(DecodeStepOp, IsItsThreeOps) {
  std::vector<Span> many;
  for (int s = 0; s < 140; ++s) many.push_back({1, s * 37 % 150});
  const std::vector<std::vector<Span>> batches = {
      {{1, 1}},
      {{1, 2500}},
      {{1, 16}, {1, 17}, {1, 128}, {1, 129}, {1, 0}, {1, 385}, {1, 1025}},
      many};
  const std::vector<AttentionCase> cases = {
      {.heads = 8, .kv_heads = 2, .size = 128, .out = BF16},
      {.heads = 8, .kv_heads = 1, .page_tokens = 16, .placing = Placing::Misaligned},
      {.heads = 12, .kv_heads = 2, .size = 256},
      {.heads = 7, .kv_heads = 1, .size = 128, .page_tokens = 256, .out = F16, .scale = -0.1F},
      {.heads = 2, .kv_heads = 2, .placing = Placing::Strided},
      {.heads = 9, .kv_heads = 1, .size = 20}};
  int turn = 0;
  for (AttentionCase test : cases) {
    for (const auto& sequences : batches) {
      SCOPED_TRACE(fmt::format("{} heads, {} sequences", test.heads, sequences.size()));
      test.sequences = sequences;
      test.lse = false;
      ++turn;
      const RopePairing pairing = turn % 3 == 0 ? RopePairing::Adjacent : RopePairing::Halves;
      Step(test, pairing, turn % 5 < 3).expect_on(device());
    }
  }
}

TEST_P(DecodeStepOp, VerifiesDrafts) {
  const std::vector<std::vector<Span>> batches = {
      {{4, 130}}, {{2, 2}}, {{16, 1100}}, {{3, 65}, {1, 17}, {8, 400}, {4, 64}, {0, 0}}};
  const std::vector<AttentionCase> cases = {
      {.heads = 8, .kv_heads = 2, .size = 128, .out = BF16},
      {.heads = 6, .kv_heads = 1, .size = 256, .padding = 3},
      {.heads = 3, .kv_heads = 1, .page_tokens = 16, .window = 6},
      {.heads = 4, .kv_heads = 1, .size = 128, .key_format = "affine4:g64", .exact_pages = 1}};
  int turn = 0;
  for (AttentionCase test : cases) {
    for (const auto& sequences : batches) {
      SCOPED_TRACE(fmt::format("{} heads, {} queries first", test.heads, sequences[0].queries));
      test.sequences = sequences;
      test.lse = false;
      ++turn;
      const RopePairing pairing = turn % 3 == 0 ? RopePairing::Adjacent : RopePairing::Halves;
      Step(test, pairing, turn % 5 < 3).expect_on(device());
    }
  }
}

TEST_P(DecodeStepOp, ThroughAWindow) {
  const std::vector<Span> sequences = {{1, 16}, {1, 129}, {1, 0}, {1, 400}, {1, 1025}};
  for (const auto& [size, window] : {std::pair(128, 1),
                                     {128, 17},
                                     {128, 18},
                                     {128, 128},
                                     {128, 300},
                                     {256, 1},
                                     {256, 17},
                                     {256, 301}}) {
    for (const char* format : {"", "affine4"}) {
      Step({.sequences = sequences,
            .size = size,
            .lse = false,
            .key_format = format,
            .window = window},
           RopePairing::Halves, true)
          .expect_on(device());
    }
  }
}

TEST_P(DecodeStepOp, OnCompressedPagesAndLongCaches) {
  const std::vector<AttentionCase> cases = {
      {.heads = 8, .size = 128, .key_format = "affine4:g64:per-channel", .value_format = "turbo3"},
      {.heads = 3, .kv_heads = 1, .key_format = "turbo3", .exact_pages = 2},
      {.heads = 4, .size = 128, .key_format = "project", .value_format = "f16", .sinks = true},
      {.heads = 8, .kv_heads = 1, .table_pages = 300, .key_format = "affine4:g64"},
      {.heads = 6,
       .kv_heads = 1,
       .size = 256,
       .key_format = "affine4:g64:per-channel",
       .value_format = "affine4:g64"},
      {.heads = 2, .size = 200, .page_tokens = 16, .key_format = "affine3"},
      {.heads = 4, .kv_heads = 1, .size = 128, .table_pages = 100}};
  int turn = 0;
  for (AttentionCase test : cases) {
    for (const auto& sequences :
         {std::vector<Span>{{1, 1500}}, {{1, 1}, {1, 0}, {1, 64}, {1, 129}}}) {
      test.sequences = sequences;
      ++turn;
      const RopePairing pairing = turn % 3 == 0 ? RopePairing::Adjacent : RopePairing::Halves;
      Step(test, pairing, turn % 5 < 3).expect_on(device());
    }
  }
}

/// CUDA has a kernel for the formats of `compact`, in which a warp may take several pages.
TEST_P(DecodeStepOp, OnCompactPages) {
  std::vector<Span> many;
  for (int s = 0; s < 70; ++s) many.push_back({1, s * 137 % 700});
  const std::vector<AttentionCase> cases = {
      {.sequences = {{1, 5000}}, .heads = 8, .size = 128, .out = BF16, .exact_pages = 2},
      {.sequences = {{1, 1}, {1, 0}, {1, 64}, {1, 129}, {1, 1030}},
       .heads = 8,
       .kv_heads = 1,
       .bad_pages = true},
      {.sequences = many, .heads = 2, .size = 128, .sinks = true},
      {.sequences = many, .heads = 2, .table_pages = 64, .exact_pages = 1},
      {.sequences = {{1, 900}, {1, 70}},
       .heads = 3,
       .kv_heads = 1,
       .scale = -4,
       .exact_pages = kLargestIndex}};
  for (AttentionCase test : cases) {
    test.lse = false;
    test.key_format = "affine4:g64:per-channel";
    test.value_format = "affine4:g64";
    Step(test, RopePairing::Halves, test.size == 128).expect_on(device());
  }
}

TEST_P(DecodeStepOp, WithSinksAndANormOfTheValues) {
  const std::vector<Span> few = {{1, 1}, {1, 0}, {1, 65}, {1, 400}};
  const std::vector<AttentionCase> cases = {
      {.sequences = few, .heads = 16, .out = BF16},
      {.sequences = few, .heads = 8, .size = 128, .window = 128},
      {.sequences = {{1, 1100}}, .size = 256, .placing = Placing::Misaligned},
      {.sequences = {{1, 9}, {1, 16}}, .size = 256, .page_tokens = 16, .table_pages = 1},
      {.sequences = few, .heads = 7, .kv_heads = 1, .table_pages = 100},
      {.sequences = few, .size = 256, .key_format = "affine4:g64", .window = 200},
      {.sequences = few, .heads = 9, .kv_heads = 3, .size = 20},
      {.sequences = few, .heads = 9, .kv_heads = 1, .size = 128},
      {.sequences = few, .heads = 8, .kv_heads = 1, .size = 512, .out = BF16}};
  for (AttentionCase test : cases) {
    SCOPED_TRACE(fmt::format("{} heads of {}", test.heads, test.size));
    test.lse = false;
    Step(test, RopePairing::Halves, true, true).expect_on(device());
    test.sinks = true;
    Step(test, RopePairing::Adjacent, false, test.size == 256).expect_on(device());
  }
}

TEST_P(DecodeStepOp, WithAMask) {
  Step({.sequences = {{1, 300}, {1, 0}, {1, 65}}, .size = 128, .lse = false, .mask = true},
       RopePairing::Halves, true)
      .expect_on(device());
}

/// A turned key may round either way, and is a value too. Long sequences give it little weight.
TEST_P(DecodeStepOp, WhereTheValuesAreTheKeys) {
  for (const auto& [heads, size] : {std::pair(4, 128), {20, 576}}) {
    Step({.sequences = {{1, 513}, {1, 0}, {1, 640}},
          .heads = heads,
          .kv_heads = 1,
          .size = size,
          .lse = false,
          .latent = true},
         RopePairing::Adjacent, false)
        .expect_on(device());
  }
}

}  // namespace
}  // namespace packdot
