#include <random>

#include "core/math.h"
#include "io/gguf_reader.h"
#include "io/scratch.h"
#include "support/refusal.h"

namespace packdot {
namespace {

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}
std::string u32(uint32_t value) { return bytes_of(value); }
std::string u64(uint64_t value) { return bytes_of(value); }
std::string str(const std::string& text) { return u64(text.size()) + text; }

std::string entry(const std::string& key, uint32_t value) { return str(key) + u32(4) + u32(value); }
std::string entry(const std::string& key, const std::string& value) {
  return str(key) + u32(8) + str(value);
}

std::string record(const std::string& name, const std::vector<uint64_t>& extents, uint32_t type,
                   uint64_t offset = 0) {
  std::string bytes = str(name) + u32(extents.size());
  for (const uint64_t extent : extents) bytes += u64(extent);
  return bytes + u32(type) + u64(offset);
}

/// A file built by hand, so that it can be wrong in ways that the writer never is.
struct Raw {
  std::vector<std::string> entries;
  std::vector<std::string> records;
  std::string data;
  uint32_t version = 3;
  int64_t alignment = 32;

  std::string bytes() const {
    std::string file = "GGUF";
    file += u32(version) + u64(records.size()) + u64(entries.size());
    for (const std::string& part : entries) file += part;
    for (const std::string& part : records) file += part;
    file.resize(round_up(std::ssize(file), alignment));
    return file + data;
  }
};

std::string zeros(size_t count) { return std::string(count, '\0'); }

std::string ternary_blocks(Format format, int64_t rows) {
  std::mt19937 random(1);
  std::vector<float> values(rows * 128);
  for (float& value : values) value = (static_cast<float>(random() % 3) - 1) * 0.03F;
  return std::string(as_text(quantize(values, rows, 128, format).data));
}

CheckpointTensor tensor_of(const std::string& name, const PackedMatrix& matrix) {
  return {name,
          {matrix.rows, matrix.cols},
          std::string(format_info(matrix.format).name),
          matrix.nbytes(),
          [matrix] { return matrix; }};
}

class Gguf : public ScratchTest {
 protected:
  Checkpoint open(const Raw& raw) const { return Checkpoint::open(write("m.gguf", raw.bytes())); }

  testing::AssertionResult rejects(const std::string& bytes, std::string_view cause) const {
    return refuses([&] { Checkpoint::open(write("m.gguf", bytes)); }, cause);
  }
  testing::AssertionResult rejects(const Raw& raw, std::string_view cause) const {
    return rejects(raw.bytes(), cause);
  }

  std::filesystem::path write_part(int index, int stated_index, uint32_t tensors = 2) const {
    Raw raw{{entry("split.no", stated_index), entry("split.count", 3),
             entry("split.tensors.count", tensors)}};
    if (index == 0) {
      raw.entries.push_back(entry("general.name", "whole"));
    } else {
      raw.records = {record(fmt::format("t{}", index), {1}, 0)};
      raw.data = bytes_of(static_cast<float>(index));
    }
    return write(fmt::format("m-{:05}-of-00003.gguf", index + 1), raw.bytes());
  }
};

TEST_F(Gguf, ReadsBothVersionsAtAnyAlignment) {
  for (const uint32_t version : {2, 3}) {
    for (const uint32_t alignment : {1, 8, 24, 4096}) {
      const int64_t second = round_up(12, alignment);
      const Checkpoint checkpoint = open({{entry("general.alignment", alignment)},
                                          {record("a", {3}, 0), record("b", {1, 2, 1}, 0, second)},
                                          zeros(second) + bytes_of(1.5F) + bytes_of(-2.0F),
                                          version,
                                          alignment});
      const CheckpointTensor& tensor = *checkpoint.find("b");
      EXPECT_EQ(tensor.shape, (std::vector<int64_t>{1, 2, 1}));
      EXPECT_EQ(tensor.read().rows, 2);
      EXPECT_EQ(dequantize(tensor.read()), (std::vector<float>{1.5F, -2.0F}));
    }
  }
}

TEST_F(Gguf, WritesWhatAHandBuiltFileHolds) {
  const Raw raw{{entry("n", 7), str("list") + u32(9) + u32(12) + u64(1) + bytes_of(0.5)},
                {record("a", {3, 1}, 0), record("b", {32, 2}, 8, 32)},
                std::string(12, 'a') + zeros(20) + std::string(68, 'b') + zeros(28)};
  open(raw).save(folder_ / "copy.gguf");
  EXPECT_EQ(read("copy.gguf"), raw.bytes());
}

TEST_F(Gguf, EveryKindOfValueSurvives) {
  Checkpoint checkpoint;
  const auto add = [&](const auto&... value) {
    const auto key = [&] { return std::to_string(checkpoint.metadata.entries().size()); };
    (checkpoint.metadata.set(key(), value), ...);
    (checkpoint.metadata.set(key(), std::vector(3, value)), ...);
  };
  add(uint8_t{1}, int8_t{-2}, uint16_t{3}, int16_t{-4}, uint32_t{5}, int32_t{-6}, 7.5F, true,
      std::string("é\0x", 4), UINT64_MAX, INT64_MIN, 0.1);
  checkpoint.save(folder_ / "m.gguf");
  EXPECT_TRUE(Checkpoint::open(folder_ / "m.gguf").metadata.entries() ==
              checkpoint.metadata.entries());
}

TEST_F(Gguf, EveryFormatSurvivesAndOutlivesItsCheckpoint) {
  for (const FormatInfo& info : all_formats()) {
    const PackedMatrix matrix = random_matrix(info.format, 3, 1024, 1);
    const Checkpoint checkpoint{{}, {tensor_of("w", matrix)}};
    if (info.gguf_id < 0) {
      EXPECT_TRUE(refuses([&] { checkpoint.save(folder_ / "m.gguf"); }, "cannot hold"));
      continue;
    }
    checkpoint.save(folder_ / "m.gguf");
    const PackedMatrix copy = Checkpoint::open(folder_ / "m.gguf").tensors.at(0).read();
    EXPECT_EQ(copy.format, info.format) << info.name;
    EXPECT_EQ(as_text(copy.data), as_text(matrix.data)) << info.name;
  }
}

TEST_F(Gguf, AFailedOrCancelledSaveKeepsTheOldFile) {
  const auto path = write("m.gguf", "old");
  Checkpoint checkpoint{{}, {tensor_of("w", random_matrix(Format::Q8_0, 2, 32, 1))}};
  const auto cancel = [](std::string_view, uint64_t, uint64_t) { fail("cancelled"); };
  EXPECT_TRUE(refuses([&] { checkpoint.save(path, cancel); }, "cancelled"));
  checkpoint.tensors[0].shape[0] = 3;
  EXPECT_TRUE(refuses([&] { checkpoint.save(path); }, "does not match"));
  EXPECT_EQ(read("m.gguf"), "old");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Gguf, TellsTheMeaningsOfId42Apart) {
  const std::string mark = entry("general.quantization_version", "TQ2_0_G128");
  const auto read_as = [&](Format stored, uint64_t rows, std::vector<std::string> entries) {
    const Raw raw{std::move(entries), {record("w", {128, rows}, 42)}, ternary_blocks(stored, rows)};
    return open(raw).tensors[0].read().format;
  };
  EXPECT_EQ(read_as(Format::Q2_0, 32, {}), Format::Q2_0);
  EXPECT_EQ(read_as(Format::PQ2_0, 32, {}), Format::PQ2_0);
  EXPECT_EQ(read_as(Format::TQ2_0_G128, 32, {mark}), Format::TQ2_0_G128);
  // So small that both sizes fit.
  EXPECT_EQ(read_as(Format::Q2_0, 1, {}), Format::Q2_0);
  // So large that the bytes speak for themselves.
  EXPECT_EQ(read_as(Format::TQ2_0_G128, 256, {}), Format::TQ2_0_G128);
  EXPECT_EQ(read_as(Format::PQ2_0, 256, {mark}), Format::PQ2_0);
  EXPECT_TRUE(rejects({{}, {record("w", {128, 64}, 42)}, zeros(64 * 35)}, "no layout of type 42"));
}

TEST_F(Gguf, MovesLlmKeysToTheArchitecture) {
  const Metadata metadata =
      open({{entry("general.architecture", "qwen3"), entry("llm.block_count", 36),
             entry("llm.context_length", 1), entry("qwen3.context_length", 2)},
            {record("blk.0.attn_q_norm.weight", {128}, 0)},
            zeros(512)})
          .metadata;
  EXPECT_EQ(metadata.integer("qwen3.block_count"), 36);
  EXPECT_EQ(metadata.integer("qwen3.context_length"), 2);
  EXPECT_EQ(metadata.integer("qwen3.attention.key_length"), 128);
  EXPECT_EQ(metadata.find("llm.block_count"), nullptr);
}

TEST_F(Gguf, AScaleTensorMultipliesItsWeight) {
  const Checkpoint checkpoint =
      open({{},
            {record("x.weight", {1, 1}, 0), record("x.scale", {1}, 0, 32)},
            bytes_of(3.0F) + zeros(28) + bytes_of(0.5F)});
  EXPECT_EQ(dequantize(checkpoint.find("x.weight")->read()), std::vector<float>{1.5F});
}

TEST_F(Gguf, ListsAnUnsupportedTypeAndNamesItOnReading) {
  const Checkpoint checkpoint =
      open({{}, {record("a", {12}, 28), record("b", {3}, 24, 96)}, zeros(96) + "xyz"});
  EXPECT_EQ(checkpoint.tensors[0].nbytes, 96);
  EXPECT_TRUE(refuses(checkpoint.tensors[0].read, "tensor a has the unsupported type F64"));
  EXPECT_EQ(as_text(read_gguf(folder_ / "m.gguf").tensors[1].data.read().bytes), "xyz");
}

TEST_F(Gguf, OpensASplitFileByAnyPart) {
  for (const auto& path : {write_part(0, 0), write_part(1, 1), write_part(2, 2)}) {
    const Checkpoint checkpoint = Checkpoint::open(path);
    EXPECT_EQ(checkpoint.metadata.entries().size(), 1);
    EXPECT_EQ(checkpoint.metadata.text("general.name"), "whole");
    EXPECT_EQ(dequantize(checkpoint.tensors.at(1).read()), std::vector<float>{2});
  }
}

TEST_F(Gguf, RefusesAnIncompleteOrMixedUpSplitFile) {
  const auto first = write_part(0, 0);
  const auto open_first = [&] { Checkpoint::open(first); };
  write_part(1, 1);
  EXPECT_TRUE(refuses(open_first, "part 3 of 3 is missing"));
  write_part(2, 1);
  EXPECT_TRUE(refuses(open_first, "is not part 3 of 3"));
  write_part(2, 2);
  write_part(0, 0, 5);
  EXPECT_TRUE(refuses(open_first, "hold 2 tensors, not 5"));
  EXPECT_TRUE(rejects(read(first.filename()), "one of 3 parts"));
}

TEST_F(Gguf, NamesWhatAFailedDownloadLeaves) {
  EXPECT_TRUE(rejects("", "is empty"));
  EXPECT_TRUE(rejects("version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"));
  EXPECT_TRUE(rejects("\n<!DOCTYPE html><html>", "HTML"));
  EXPECT_TRUE(rejects("Entry not found", "not a GGUF file"));
  EXPECT_TRUE(rejects(str("{\"a\":{}}"), "safetensors"));
  const std::string whole =
      Raw{{entry("a", "text")}, {record("a", {8}, 0), record("b", {8}, 0, 32)}, zeros(64)}.bytes();
  for (size_t size = 4; size < whole.size(); ++size) {
    EXPECT_TRUE(rejects(whole.substr(0, size), "truncated")) << size;
  }
}

TEST_F(Gguf, RefusesABadHeader) {
  EXPECT_TRUE(rejects(Raw{.version = 1}, "version 1"));
  EXPECT_TRUE(rejects(Raw{.version = 3 << 24}, "byte-swapped"));
  const std::string start = Raw().bytes().substr(0, 8);
  EXPECT_TRUE(rejects(start + u64(1ULL << 60) + u64(0), "tensors are above the limit"));
  EXPECT_TRUE(rejects(start + u64(0) + u64(1ULL << 60), "keys are above the limit"));
  const auto with = [](std::vector<std::string> entries) { return Raw{std::move(entries)}; };
  EXPECT_TRUE(rejects(with({entry("a", 1), entry("a", 2)}), "duplicate metadata key a"));
  EXPECT_TRUE(rejects(with({entry("", 1)}), "key is empty"));
  EXPECT_TRUE(rejects(with({str("a") + u32(13)}), "unknown value type 13"));
  EXPECT_TRUE(rejects(with({str("a") + u32(9) + u32(9)}), "nested"));
  EXPECT_TRUE(rejects(with({str("a") + u32(9) + u32(8) + u64(UINT64_MAX)}), "limit"));
  EXPECT_TRUE(rejects(with({str("a") + u32(8) + u64(UINT64_MAX)}), "past its end"));
  EXPECT_TRUE(rejects(with({entry("general.alignment", 12)}), "power of two"));
  EXPECT_TRUE(rejects(with({entry("general.alignment", 0U)}), "must be 1 to"));
  EXPECT_TRUE(rejects(with({entry("prism.hadamard.version", 1)}), "prism.hadamard"));
}

TEST_F(Gguf, RefusesABadTensor) {
  const auto with = [](std::vector<std::string> records) {
    return Raw{{}, std::move(records), zeros(256)};
  };
  const std::string first = record("a", {8}, 0);
  EXPECT_TRUE(rejects(with({first, record("a", {8}, 0, 32)}), "duplicate tensor a"));
  EXPECT_TRUE(rejects(with({record(std::string(64, 'a'), {8}, 0)}), "name has 64 bytes"));
  EXPECT_TRUE(rejects(with({record("a", {1, 1, 1, 1, 1}, 0)}), "rank"));
  EXPECT_TRUE(rejects(with({record("a", {8}, 99)}), "unknown tensor type 99"));
  EXPECT_TRUE(rejects(with({record("a", {16, 2}, 2)}), "not a multiple of the q4_0 block"));
  EXPECT_TRUE(rejects(with({record("a", {1ULL << 32, 1ULL << 32}, 0)}), "overflows"));
  EXPECT_TRUE(rejects(with({record("a", {UINT64_MAX}, 0)}), "overflows"));
  EXPECT_TRUE(rejects(with({record("a", {8}, 0, 32)}), "out of order"));
  EXPECT_TRUE(rejects(with({first, record("b", {8}, 0, 40)}), "alignment"));
  EXPECT_TRUE(rejects(with({first, record("b", {8}, 0, 0)}), "its offsets give 0"));
  EXPECT_TRUE(rejects(with({first, record("b", {8}, 0, 64)}), "its offsets give 64"));
  EXPECT_TRUE(rejects(with({first, record("b", {8}, 0, 1ULL << 63)}), "truncated"));
}

}  // namespace
}  // namespace packdot
