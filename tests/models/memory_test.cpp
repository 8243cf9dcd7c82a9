// Memory stays flat in a process that runs for long, and running out of it does no harm.
#include <gtest/gtest.h>
#include <malloc.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "core/cgroup.h"
#include "io/input_file.h"
#include "models/flux/shapes.h"
#include "models/logits.h"
#include "packdot/denoiser.h"
#include "packdot/quantize.h"
#include "support/devices.h"
#include "support/refusal.h"

// Present under a sanitizer, whose allocator replaces the C library's.
extern "C" [[gnu::weak]] size_t __sanitizer_get_current_allocated_bytes();

namespace packdot {
namespace {

struct Holdings {
  static Holdings of(const Device& device) {
    device.synchronize();
    const auto entries = [](const char* folder) {
      return std::distance(std::filesystem::directory_iterator(folder), {});
    };
    const struct mallinfo2 heap = mallinfo2();
    const bool apart = device.info().name.starts_with("cuda");
    return {static_cast<int64_t>(__sanitizer_get_current_allocated_bytes != nullptr
                                     ? __sanitizer_get_current_allocated_bytes()
                                     : heap.uordblks + heap.hblkhd),
            apart ? -static_cast<int64_t>(device.free_memory().value_or(0)) : 0,
            entries("/proc/self/fd"), entries("/proc/self/task")};
  }

  void expect_like(const Holdings& before) const {
    // Less than the smallest block for each sequence, and far less than a model for each load.
    EXPECT_LT(heap - before.heap, 128 << 10);
    EXPECT_LE(device, before.device);
    EXPECT_EQ(files, before.files);
    EXPECT_LE(threads, before.threads);
  }

  int64_t heap, device, files, threads;
};

PACKDOT_DEVICE_SUITE(LongUse);

TEST_P(LongUse, TenThousandSequencesLeaveMemoryFlat) {
  LanguageModel model(quantize(TinyModel{}.checkpoint(), "q4_0"), device(),
                      {.sequences = 3, .kv = kv_preset("compact")});
  const std::vector<Token> tokens = random_tokens(70);
  Sequence prefix = model.new_sequence();
  run(model, prefix, tokens, Predict::None);
  const size_t cached = model.kv_bytes_in_use();
  const auto churn = [&](int sequences) {
    for (int i = 0; i < sequences / 2; ++i) {
      Sequence fresh = model.new_sequence();
      Sequence twin = model.fork(prefix);
      if (i % 100 == 0)
        model.greedy({{{&fresh, Tokens(tokens).first(1)}, {&twin, Tokens(tokens).last(1)}}});
    }
  };
  churn(1000);
  const Holdings before = Holdings::of(device());
  churn(10'000);
  Holdings::of(device()).expect_like(before);
  EXPECT_EQ(model.kv_bytes_in_use(), cached);
}

TEST_P(LongUse, AHundredLoadsLeaveMemoryFlat) {
  const std::string path = testing::TempDir() + test_name(GetParam().name) + "-long-use.gguf";
  quantize(TinyModel{}.checkpoint(), "q4_0").save(path);
  const auto load = [&](int times) {
    for (int i = 0; i < times; ++i) {
      LanguageModel model(Checkpoint::open(path), Device::open(GetParam().name));
      // From its second step on, a device may prepare the next one ahead.
      Sequence sequence = model.new_sequence();
      for (const Token& token : random_tokens(3)) run(model, sequence, {&token, 1});
    }
  };
  load(5);
  const Holdings before = Holdings::of(device());
  load(100);
  Holdings::of(device()).expect_like(before);
  std::filesystem::remove(path);
}

/// Leaves the process about this many megabytes more, for as long as it lives.
class RoomFor {
 public:
  explicit RoomFor(int megabytes) {
    const double held = named_number("/proc/self/status", "RssAnon:").value_or(0);
    setenv(kName, std::to_string(static_cast<int>(held / 1e6) + megabytes).c_str(), 1);
  }
  RoomFor(const RoomFor&) = delete;
  RoomFor& operator=(const RoomFor&) = delete;
  ~RoomFor() { unsetenv(kName); }

 private:
  static constexpr const char* kName = "PACKDOT_MEMORY_LIMIT";
};

template <class Call>
testing::AssertionResult runs_out(Call call, std::string_view cause) {
  return refuses(
      [&] {
        try {
          call();
        } catch (const OutOfMemory&) {
          throw;
        } catch (const Error& error) {
          ADD_FAILURE() << "another kind of error: " << error.what();
        }
      },
      cause);
}

/// Its 4 GiB are only declared, so reading them fails.
Checkpoint with_huge_embedding(Checkpoint checkpoint) {
  checkpoint.tensors.front() = {"token_embd.weight", {1 << 22, 256}, "f32", uint64_t{4} << 30};
  return checkpoint;
}

TEST(HostMemory, BlocksCountBeforeTheyAreFilled) {
  const Device device = Device::open("cpu");
  const RoomFor room(150);
  const auto allocate = [&] { return device.allocate(DType::U8, 100, 1'000'000); };
  Buffer first = allocate();
  EXPECT_LT(*device.free_memory(), 55'000'000);
  EXPECT_TRUE(runs_out(allocate, "MB on the host, which has"));
  first = {};
  EXPECT_NO_THROW(allocate());
}

TEST(HostMemory, WeightsAreRefusedUnreadWithATypeThatFits) {
  const Device device = Device::open("cpu");
  const Checkpoint small = TinyModel{.tied = true}.checkpoint();
  const Checkpoint large = with_huge_embedding(small);
  const auto load = [&] { LanguageModel(large, device); };
  for (const auto& [megabytes, advice] :
       {std::pair(2000, "as type q8_0 they would fit, in about 1.14 GB"),
        {900, "as type q4_k"},
        {100, "only a smaller model"}}) {
    const RoomFor room(megabytes);
    EXPECT_TRUE(runs_out(load, advice));
    EXPECT_TRUE(runs_out(load, "the weights take 4.30 GB, but cpu"));
    LanguageModel model(small, device);
    EXPECT_EQ(run_alone(model, random_tokens(2)).size(), 2 * TinyModel::kVocabulary);
  }

  Checkpoint klein = {.tensors = flux::transformer_tensors({})};
  for (CheckpointTensor& tensor : klein.tensors) {
    tensor.type = "bf16";
    tensor.nbytes = 2 * element_count(tensor.shape);
  }
  const RoomFor room(3000);
  EXPECT_TRUE(runs_out([&] { Denoiser(klein, device); }, "as type q4_k"));
}

TEST(HostMemory, ACacheThatCannotGrowKeepsItsTokens) {
  LanguageModel model(TinyModel{}.checkpoint(), Device::open("cpu"),
                      {.context = 1 << 20, .batch_tokens = 1 << 16});
  const std::vector<Token> tokens = random_tokens(60'000);
  const Logits expected = run_alone(model, Tokens(tokens).first(11));
  Sequence sequence = model.new_sequence();
  run(model, sequence, Tokens(tokens).first(10));
  const RoomFor room(20);
  EXPECT_TRUE(
      runs_out([&] { run(model, sequence, tokens, Predict::None); },
               "cannot grow to 61.5 MB, for 60010 tokens of this sequence, but 10 tokens fit"));
  EXPECT_TRUE(runs_out([&] { run(model, sequence, tokens); }, "cannot allocate 48.0 MB"));
  EXPECT_LE(distance(run(model, sequence, Tokens(tokens).subspan(10, 1)), rows(expected, 10)),
            kFloatBound);
}

class CudaMemory : public DeviceTest {
 protected:
  void SetUp() override {
    const std::optional<DeviceInfo> gpu = first_device("cuda");
    if (!gpu) GTEST_SKIP() << "this build has no CUDA";
    open(*gpu);
    if (!IsSkipped() && !device().free_memory()) GTEST_SKIP() << "this GPU uses the host's memory";
  }

  /// Takes the GPU's memory but for about this much.
  Buffer all_but(int64_t megabytes) const {
    const auto free = static_cast<int64_t>(*device().free_memory() / 1'000'000);
    return device().allocate(DType::U8, free - megabytes, 1'000'000);
  }
};

TEST_F(CudaMemory, BlocksAndWeightsAreRefusedWithWhatFits) {
  const Checkpoint small = TinyModel{.tied = true}.checkpoint();
  const Checkpoint large = with_huge_embedding(small);
  const Buffer taken = all_but(2000);
  EXPECT_TRUE(runs_out([&] { device().allocate(DType::U8, 3000, 1'000'000); },
                       "cannot allocate 3.00 GB on the GPU, which has"));
  {
    const RoomFor on_host(100);
    EXPECT_TRUE(runs_out([&] { LanguageModel(large, device()); }, "with the CPU has"));
  }
  LanguageModel model(small, device());
  EXPECT_EQ(run_alone(model, random_tokens(2)).size(), 2 * TinyModel::kVocabulary);
}

TEST_F(CudaMemory, ACacheThatCannotGrowKeepsItsTokens) {
  LanguageModel model(TinyModel{}.checkpoint(), device(), {.context = 1 << 20});
  const std::vector<Token> tokens = random_tokens(200'000);
  const Logits expected = run_alone(model, Tokens(tokens).first(11));
  Sequence sequence = model.new_sequence();
  run(model, sequence, Tokens(tokens).first(10));
  const Buffer taken = all_but(100);
  EXPECT_TRUE(runs_out([&] { run(model, sequence, tokens, Predict::None); }, "tokens fit"));
  EXPECT_LE(distance(run(model, sequence, Tokens(tokens).subspan(10, 1)), rows(expected, 10)),
            kFloatBound);
}

}  // namespace
}  // namespace packdot
