#include "backends/webgpu/preprocessor.h"

#include <gtest/gtest.h>

#include "support/refusal.h"

namespace packdot::webgpu {
namespace {

/// Without white space.
std::string processed(std::string_view text, const Definitions& definitions = {},
                      std::string_view instance = {}) {
  const ShaderFile files[] = {{"first", text}, {"other", "other; // remark"}};
  std::string result = preprocess("first", definitions, instance, files);
  std::erase_if(result, [](char c) { return c == ' ' || c == '\n'; });
  return result;
}

TEST(WgslPreprocessor, TakesTheFirstBranchThatHolds) {
  const auto chosen = [](std::string_view kind, bool flag) {
    return processed("#if KIND == a\nA\n#if !FLAG\nN\n#endif\n#elif FLAG\nF\n#else\nE\n#endif\nZ",
                     {{"KIND", kind}, {"FLAG", flag}});
  };
  EXPECT_EQ(chosen("a", true), "AZ");
  EXPECT_EQ(chosen("a", false), "ANZ");
  EXPECT_EQ(chosen("b", true), "FZ");
  EXPECT_EQ(chosen("b", false), "EZ");
  EXPECT_EQ(processed("#if K != a\nA\n#endif\n#if K != b\nB\n#endif", {{"K", "a"}}), "B");
}

TEST(WgslPreprocessor, IncludesOnceAndNamesAnInstance) {
  EXPECT_EQ(processed("#include \"other\"\n#include \"other\"\n$_at(args.$)", {{"N", 3}}, "x"),
            "constx_N=3u;other;x_at(args.x)");
}

TEST(WgslPreprocessor, UnrollsNestedLoops) {
  EXPECT_EQ(processed("a unroll i < N { unroll j < 1 { if b { c } } } d", {{"N", 2}}),
            "constN=2u;a{leti=0u;{letj=0u;ifb{c}}}{leti=1u;{letj=0u;ifb{c}}}d");
  EXPECT_EQ(processed("a unroll i < 0 { b } c"), "ac");
}

TEST(WgslPreprocessor, RefusesMistakes) {
  EXPECT_TRUE(refuses([] { processed("#if TYPO\n#endif"); }, "TYPO, which is not defined"));
  EXPECT_TRUE(refuses([] { processed("#if A", {{"A", true}}); }, "lacks an #endif"));
  EXPECT_TRUE(refuses([] { processed("#endif"); }, "an #endif too many"));
  EXPECT_TRUE(refuses([] { processed("#define A"); }, "unknown directive #define"));
  EXPECT_TRUE(refuses([] { processed("#include \"none\""); }, "no shader none"));
  EXPECT_TRUE(refuses([] { processed("unroll i < 2 { {}"); }, "closing brace"));
}

}  // namespace
}  // namespace packdot::webgpu
