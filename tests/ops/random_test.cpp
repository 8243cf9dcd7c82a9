// Random shapes, formats and page tables, against the reference.
#include <gtest/gtest.h>

#include <array>

#include "ops/attention_case.h"
#include "ops/linear_case.h"
#include "ops/page_formats.h"
#include "support/cases.h"
#include "support/devices.h"

namespace packdot {
namespace {

class RandomOps : public OnEveryDevice {
 protected:
  /// On WebGPU, nearly every case has shaders of its own to compile.
  int cases(int usual) const { return GetParam().name.starts_with("webgpu") ? usual / 10 : usual; }
};

INSTANTIATE_TEST_SUITE_P(, RandomOps, testing::ValuesIn(list_devices()), device_name);

TEST_P(RandomOps, Linear) {
  const std::vector<WeightKind> kinds = weight_kinds();
  for_cases(cases(80), [&](Draw& draw) {
    const bool swiglu = draw.one_in(4);
    std::vector stack(swiglu ? 2 : draw.between(1, 3), draw.among(kinds));
    int64_t cols = draw.size(1200);
    for (WeightKind& kind : stack) {
      if (!swiglu && draw.one_in(2)) kind = draw.among(kinds);
      cols = kind.fit(cols);  // blocks are powers of two, so the earlier kinds still fit
    }
    LinearCase test = {
        .x = activations(draw.among(kFloatTypes), draw.size(100), cols),
        .output = draw.among(kFloatTypes),
        .vectors = draw.among(kFloatTypes),
        .placing = draw.among(kPlacings),
        .norm = draw.one_in(2),
        .bias = draw.one_in(2),
        .swiglu = swiglu,
        .residual = draw.among(std::array{Residual::None, Residual::Apart, Residual::InPlace})};
    test.gate = test.residual != Residual::None && draw.one_in(2);
    const int rows = draw.size(150);
    for (const WeightKind& kind : stack) {
      test.parts.push_back(kind.random(swiglu ? rows : draw.size(150), cols, draw.seed()));
    }
    expect_linear(device(), test);
  });
}

AttentionCase random_attention(Draw& draw) {
  AttentionCase test = {.kv_heads = draw.between(1, 3),
                        .size = draw.one_in(2) ? draw.size(256) : 64 * draw.between(1, 2),
                        .page_tokens = 16 << draw.between(0, 3),
                        .padding = draw.between(0, 2),
                        .in = draw.among(kFloatTypes),
                        .out = draw.among(kFloatTypes),
                        .placing = draw.among(kPlacings),
                        .lse = draw.one_in(2),
                        .causal = !draw.one_in(4),
                        .bad_pages = draw.one_in(3),
                        .seed = draw.seed()};
  test.heads = test.kv_heads * draw.size(8);
  test.sequences = {{draw.size(50), draw.size(400)}};
  while (test.sequences.size() < 5 && draw.one_in(2)) {
    test.sequences.push_back({draw.size(20) - 1, draw.size(300) - 1});
  }
  return test;
}

TEST_P(RandomOps, Attention) {
  for_cases(cases(40), [&](Draw& draw) {
    AttentionCase test = random_attention(draw);
    test.ragged = draw.one_in(3);
    expect_attention(device(), test);
  });
}

TEST_P(RandomOps, AttentionOnPackedAndSelectedPages) {
  for_cases(cases(30), [&](Draw& draw) {
    AttentionCase test = random_attention(draw);
    test.size = 64 * draw.between(1, 2);
    test.key_format = draw.among(draw.one_in(6) ? kKeyOnlyFormats : kValueFormats);
    test.value_format = draw.among(kValueFormats);
    test.exact_pages = draw.between(0, 3);
    test.selected = draw.one_in(2) ? draw.between(1, 6) : 0;
    test.list_per_head = test.selected > 0 && draw.one_in(2);
    expect_attention(device(), test);
  });
}

}  // namespace
}  // namespace packdot
