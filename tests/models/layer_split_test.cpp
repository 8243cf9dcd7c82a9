// Models whose layers lie on several devices. family_passes_test.cpp has the other families.
#include "models/layer_split.h"

#include <gmock/gmock.h>

#include "models/budget.h"
#include "models/rollback.h"
#include "support/warnings.h"

namespace packdot {
namespace {

Device twice(const Device& device) {
  return Device::open(fmt::format("{0}+{0}", device.info().name), device.options());
}

PACKDOT_DEVICE_SUITE(Joined);

TEST_P(Joined, GivesTheVeryLogitsOfOneDevice) {
  const std::vector<Token> tokens = random_tokens(150);
  KvOptions kv = kv_preset("compact");
  kv.window = 0;
  kv.layers = {{1, parse_page_format("affine8"), parse_page_format("f16")},
               {.layer = 0, .kv_head = 1}};
  for (const auto& [checkpoint, cache] :
       {std::pair(TinyModel{.tied = true}.checkpoint(), kv), {hybrid(32, true), KvOptions()}}) {
    const ModelOptions options = {.context = 256, .batch_tokens = 64, .kv = cache};
    LanguageModel whole(checkpoint, device(), options);
    LanguageModel split(checkpoint, twice(device()), options);
    EXPECT_EQ(distance(run_alone(split, tokens), run_alone(whole, tokens)), 0);
    LanguageModel other(checkpoint, device(), options);
    EXPECT_EQ(errors_after_rollbacks(split, whole, 60, 70),
              errors_after_rollbacks(other, whole, 60, 70));
  }
}

TEST_P(Joined, TwoGpusHoldWhatOneCannot) {
  if (device().kind() == DeviceKind::Host) return;
  const Checkpoint checkpoint = hybrid(32, false);
  const ModelOptions options = {.context = 256, .batch_tokens = 64};
  const std::vector<Token> tokens = random_tokens(70);
  LanguageModel whole(checkpoint, device(), options);
  const auto said_by = [&](const Device& on) {
    return warnings_of([&] {
      LanguageModel model(checkpoint, on, options);
      EXPECT_LE(distance(run_alone(model, tokens), run_alone(whole, tokens)), 2 * kFloatBound);
    });
  };
  const Device small = with_room_for(0.85, device(), checkpoint, options);
  EXPECT_THAT(said_by(small), testing::HasSubstr("does not fit"));
  EXPECT_EQ(said_by(twice(small)), "");
  const std::string both = said_by(twice(with_room_for(0, device(), checkpoint, options)));
  EXPECT_THAT(both, testing::HasSubstr("does not fit"));
}

TEST(LayerSplit, GivesEachMemberARunAndItsShareOfTheCache) {
  const Checkpoint checkpoint = hybrid(32, true);
  const ModelSpec spec = spec_for_drafts(checkpoint, {});
  const LayerSplit split(checkpoint, spec, Device::open("cpu+cpu"));
  std::vector<size_t> members;
  for (int layer = -1; layer <= spec.layers; ++layer) members.push_back(split.member_of(layer));
  // What lies outside the layers, and the MTP head, count against the first.
  EXPECT_THAT(members, testing::ElementsAre(0, 0, 1, 1, 0));
  EXPECT_GE(split.cache_share(0) + split.cache_share(1), 1);
  EXPECT_EQ(LayerSplit(checkpoint, spec, Device::open("cpu")).cache_share(0), 1);
}

}  // namespace
}  // namespace packdot
