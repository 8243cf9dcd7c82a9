// Models that are larger than their GPU. family_passes_test.cpp has those with experts.
#include <gmock/gmock.h>

#include "models/budget.h"
#include "models/rollback.h"
#include "support/refusal.h"
#include "support/warnings.h"

namespace packdot {
namespace {

using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;

class SmallGpu : public OnEveryDevice {
 protected:
  /// Returns the warning.
  std::string expect_the_logits_of_the_whole(const Checkpoint& checkpoint, double share) {
    const ModelOptions options = {.context = 256, .batch_tokens = 64};
    const std::vector<Token> tokens = random_tokens(70);
    LanguageModel whole(checkpoint, device(), options);
    return warnings_of([&] {
      LanguageModel split(checkpoint, with_room_for(share, device(), checkpoint, options), options);
      EXPECT_LE(distance(run_alone(split, tokens), run_alone(whole, tokens)), 2 * kFloatBound);
      EXPECT_LE(std::ranges::max(errors_after_rollbacks(split, whole, 60, 70)), 2 * kFloatBound);
    });
  }
};

INSTANTIATE_TEST_SUITE_P(, SmallGpu, testing::ValuesIn(list_gpus()), device_name);

TEST_P(SmallGpu, TheEmbeddingGivesWayFirstThenLayersAndLastTheHead) {
  const Checkpoint checkpoint = TinyModel{"qwen2"}.checkpoint();
  EXPECT_EQ(expect_the_logits_of_the_whole(checkpoint, 1.1), "");
  EXPECT_THAT(expect_the_logits_of_the_whole(checkpoint, 1.02), EndsWith("CPU: the embedding\n"));
  EXPECT_THAT(expect_the_logits_of_the_whole(checkpoint, 0.7),
              EndsWith("CPU: the embedding, the dense matrices of 1 of 2 layers\n"));
  EXPECT_THAT(expect_the_logits_of_the_whole(checkpoint, 0),
              AllOf(HasSubstr("does not fit " + device().info().name),
                    EndsWith("2 of 2 layers, the output head\n")));
}

TEST_P(SmallGpu, ATiedEmbeddingStaysWithTheHead) {
  const Checkpoint checkpoint = TinyModel{.tied = true}.checkpoint();
  EXPECT_THAT(expect_the_logits_of_the_whole(checkpoint, 0.7),
              EndsWith("CPU: the dense matrices of 1 of 2 layers\n"));
  EXPECT_THAT(expect_the_logits_of_the_whole(checkpoint, 0), EndsWith("the output head\n"));
}

TEST_P(SmallGpu, RecurrentLayersAndAnMtpHeadRunOnTheHost) {
  EXPECT_THAT(expect_the_logits_of_the_whole(hybrid(32, true), 0.4), HasSubstr("of 4 layers"));
}

TEST_P(SmallGpu, ABudgetCountsWhatIsAlive) {
  const Device small = Device::open(device().info().name, {.gpu_memory = 1'000'000});
  {
    const Buffer buffer = small.allocate(DType::U8, 1, 300'000);
    const Buffer pool = small.reserve(DType::U8, 1, 200'000);
    const Matrix matrix = small.load(random_matrix(Format::Q8_0, 256, 1024, 1));
    EXPECT_EQ(small.free_memory(), 500'000 - matrix.nbytes());
    EXPECT_TRUE(refuses([&] { small.allocate(DType::U8, 1, 300'000); }, "budget of 1.0 MB"));
    EXPECT_THROW(small.load(random_matrix(Format::Q8_0, 256, 1024, 1)), OutOfMemory);
  }
  EXPECT_EQ(small.free_memory(), 1'000'000);
}

TEST(GpuMemory, DoesNothingOnTheCpu) {
  EXPECT_THAT(
      warnings_of([] { Device::open("cpu", {.gpu_memory = 1}).allocate(DType::F32, 9, 9); }),
      HasSubstr("does nothing on cpu"));
}

}  // namespace
}  // namespace packdot
