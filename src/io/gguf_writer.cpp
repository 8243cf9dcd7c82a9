#include <algorithm>
#include <type_traits>
#include <unordered_set>

#include "core/check.h"
#include "core/math.h"
#include "io/gguf_checkpoint.h"
#include "io/gguf_types.h"
#include "io/input_file.h"
#include "io/output_file.h"
#include "io/tensor_scales.h"
#include "io/tokenizer_keys.h"
#include "packdot/adapter.h"
#include "packdot/checkpoint.h"

namespace packdot {
namespace {

class HeaderWriter {
 public:
  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(bytes_)); }

  template <class T>
  requires std::is_arithmetic_v<T>
  void put(T value) { bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T)); }

  void put(std::string_view text) {
    put<uint64_t>(text.size());
    bytes_ += text;
  }

  template <class T>
  void put(const std::vector<T>& values) {
    put<uint64_t>(values.size());
    for (const T& value : values) put(value);
  }

  void put_entry(std::string_view key, const Metadata::Value& value) {
    put(key);
    if (value.index() >= gguf::kScalarKinds) put(gguf::kArrayId);
    put(gguf::value_id(value.index() % gguf::kScalarKinds));
    std::visit([&](const auto& stored) { put(stored); }, value);
  }

 private:
  std::string bytes_{gguf::kMagic};
};

struct Placement {
  const CheckpointTensor* tensor;
  Format format;
  int64_t offset;
  int64_t nbytes;
};

std::vector<Placement> lay_out(const Checkpoint& checkpoint, int64_t alignment) {
  std::vector<Placement> placements;
  std::unordered_set<std::string_view> names;
  int64_t offset = 0;
  for (const CheckpointTensor& tensor : checkpoint.tensors) {
    about("cannot write tensor " + tensor.name, [&] {
      check(!tensor.name.empty() && tensor.name.size() <= gguf::kMostNameBytes,
            "its name must have 1 to {} bytes", gguf::kMostNameBytes);
      check(names.insert(tensor.name).second, "its name is a duplicate");
      check(tensor.shape.size() <= gguf::kMostRank, "its rank is above {}", gguf::kMostRank);
      const Format format = parse_format(tensor.type);
      check(format_info(format).gguf_id >= 0, "GGUF files cannot hold {}", tensor.type);
      const auto nbytes = static_cast<int64_t>(gguf::tensor_type(format).nbytes(tensor.shape));
      placements.push_back({&tensor, format, offset, nbytes});
      offset += round_up(nbytes, alignment);
    });
  }
  return placements;
}

/// The metadata, made to say what id 42 means in this file, and nothing of this machine.
Metadata marked(Metadata metadata, const std::vector<Placement>& placements) {
  metadata.erase(tokenizer_keys::kRefusal);
  const auto holds = [&](Format format) {
    return std::ranges::count(placements, format, &Placement::format) > 0;
  };
  if (holds(Format::TQ2_0_G128)) {
    check(!holds(Format::Q2_0), "q2_0 and tq2_0_g128 share an id, so one file cannot hold both");
    metadata.set(gguf::kVersionKey, std::string(gguf::kScaleLastMark));
  }
  return metadata;
}

HeaderWriter header_of(const Metadata& metadata, const std::vector<Placement>& placements) {
  HeaderWriter header;
  header.put<uint32_t>(3);
  header.put<uint64_t>(placements.size());
  header.put<uint64_t>(metadata.entries().size());
  for (const auto& [key, value] : metadata.entries()) header.put_entry(key, value);
  for (const Placement& placement : placements) {
    const std::vector<int64_t>& shape = placement.tensor->shape;
    header.put(placement.tensor->name);
    header.put<uint32_t>(shape.size());
    std::for_each(shape.rbegin(), shape.rend(), [&](int64_t extent) { header.put(extent); });
    header.put<uint32_t>(format_info(placement.format).gguf_id);
    header.put(placement.offset);
  }
  return header;
}

void check_multipliers(const Checkpoint& checkpoint, const CheckpointTensor& tensor,
                       const PackedMatrix& matrix) {
  const CheckpointTensor* scale = checkpoint.find(gguf::scale_name(tensor.name));
  const bool applies = scale != nullptr && !is_routing_scale(checkpoint, scale->name);
  const std::vector<float> held = applies ? dequantize(scale->read()) : std::vector{1.0F};
  check(multipliers_of(matrix, std::ssize(held)) == held,
        "cannot write tensor {}: as {} its weights need {}, which no .scale tensor holds; bf16 "
        "takes weights of any size",
        tensor.name, tensor.type,
        matrix.scales.empty() ? fmt::format("a multiplier of {}", matrix.multiplier)
                              : "a scale for each row");
}

}  // namespace

uint64_t gguf_bytes(const Checkpoint& checkpoint) {
  const int64_t alignment = gguf::alignment(checkpoint.metadata);
  const std::vector<Placement> placements = lay_out(checkpoint, alignment);
  const int64_t data = placements.empty() ? 0 : placements.back().offset + placements.back().nbytes;
  const HeaderWriter header = header_of(marked(checkpoint.metadata, placements), placements);
  return round_up(std::ssize(header.bytes()), alignment) + round_up(data, alignment);
}

void Checkpoint::save(const std::filesystem::path& path, const Progress& progress) const {
  if (!adapters.empty()) return merge_adapters(*this).save(path, progress);
  const int64_t alignment = gguf::alignment(metadata);
  const std::vector<Placement> placements = lay_out(*this, alignment);
  const int64_t total =
      placements.empty() ? 0 : placements.back().offset + placements.back().nbytes;

  OutputFile file(path);
  const auto write_padded = [&](std::span<const std::byte> bytes) {
    file.write(bytes);
    file.write(std::vector<std::byte>(round_up(std::ssize(bytes), alignment) - bytes.size()));
  };
  write_padded(header_of(marked(metadata, placements), placements).bytes());
  for (const auto& [tensor, format, offset, nbytes] : placements) {
    const PackedMatrix matrix = tensor->read();
    check(matrix.format == format && std::ssize(matrix.data) == nbytes && !matrix.transposed,
          "cannot write tensor {}: its data does not match its type and shape", tensor->name);
    check_multipliers(*this, *tensor, matrix);
    write_padded(matrix.data);
    if (progress) progress(path.filename().string(), offset + nbytes, total);
  }
  file.commit();
}

}  // namespace packdot
