#include "io/safetensors.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/check.h"
#include "core/floats.h"
#include "core/names.h"
#include "io/json_file.h"

namespace packdot {
namespace {

using Header = nlohmann::json;

constexpr uint64_t kMostJsonBytes = 8 << 20;

struct ElementType {
  std::string_view name;
  int bytes;
  std::optional<Format> format;
};

// clang-format off
constexpr std::array<ElementType, 16> kElementTypes = {{
    {"f32", 4, Format::F32}, {"f16", 2, Format::F16}, {"bf16", 2, Format::BF16}, {"f64", 8},
    {"f8_e4m3", 1}, {"f8_e5m2", 1}, {"f8_e8m0", 1}, {"bool", 1},
    {"i8", 1}, {"i16", 2}, {"i32", 4}, {"i64", 8}, {"u8", 1}, {"u16", 2}, {"u32", 4}, {"u64", 8},
}};
// clang-format on

std::vector<int64_t> counts(const Header& entry, const char* key) {
  const auto is_count = [](const Header& value) {
    return value.is_number_unsigned() && std::in_range<int64_t>(value.get<uint64_t>());
  };
  const auto list = entry.find(key);
  check(
      list != entry.end() && list->is_array() && std::all_of(list->begin(), list->end(), is_count),
      "its {} is not a list of whole numbers", key);
  return list->get<std::vector<int64_t>>();
}

StoredTensor locate(const Header& entry, const FileRange& data) {
  check(entry.contains("dtype") && entry["dtype"].is_string(), "it has no dtype");
  StoredTensor tensor{.shape = counts(entry, "shape"),
                      .type = lower_case(entry["dtype"].get<std::string>())};
  const auto type = std::ranges::find(kElementTypes, tensor.type, &ElementType::name);
  check(type != kElementTypes.end(), "its type {} is not supported", upper_case(tensor.type));
  tensor.format = type->format;

  const std::vector<int64_t> range = counts(entry, "data_offsets");
  const int64_t nbytes = element_count(tensor.shape) * type->bytes;
  check(range.size() == 2 && range[1] - range[0] == nbytes,
        "its data_offsets do not span the {} bytes of its shape", nbytes);
  check(std::cmp_less_equal(range[1], data.size()),
        "the file is truncated: it ends {} bytes too soon", range[1] - data.size());
  tensor.data = data.slice(range[0], nbytes);
  return tensor;
}

/// With the data after it.
std::pair<Header, FileRange> read_header(const FileRange& file) {
  const FileBytes start = file.slice(0, 9).read();
  check(file.size() > 8 && start.bytes[8] == std::byte{'{'}, "not a safetensors file");
  const auto size = load_unaligned<uint64_t>(start.bytes.data());
  check(size <= file.size() - 8, "the file is truncated or corrupt: it ends inside its header");
  check(size <= kMostJsonBytes, "the header is larger than {} MiB", kMostJsonBytes >> 20);
  return {parse_json(as_text(file.slice(8, size).read().bytes), "the header"),
          file.slice(8 + size)};
}

std::vector<StoredTensor> read_tensors(const FileRange& file) {
  Header header;
  FileRange data;
  std::tie(header, data) = read_header(file);
  std::vector<StoredTensor> tensors;
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    if (entry.key() == "__metadata__") continue;
    tensors.push_back(about("tensor " + entry.key(), [&] { return locate(*entry, data); }));
    tensors.back().name = entry.key();
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.data.offset(), tensor.data.size());
  });
  uint64_t end = data.offset();
  for (const StoredTensor& tensor : tensors) {
    check(tensor.data.offset() == end, "tensor {} overlaps another or follows a gap", tensor.name);
    end += tensor.data.size();
  }
  check(end == data.offset() + data.size(), "bytes follow the last tensor");
  return tensors;
}

}  // namespace

std::vector<StoredTensor> read_safetensors(const std::filesystem::path& path) {
  const FileRange file = open_input(path);
  return about(path.string(), [&] { return read_tensors(file); });
}

std::map<std::string, std::string> read_safetensors_metadata(const std::filesystem::path& path) {
  const Header stated = read_header(open_input(path)).first.value("__metadata__", Header());
  std::map<std::string, std::string> texts;
  for (const auto& [key, value] : stated.items()) {
    if (value.is_string()) texts[key] = value.get<std::string>();
  }
  return texts;
}

StoredTensors read_safetensors_folder(const std::filesystem::path& folder,
                                      const SafetensorsNames& names) {
  std::vector<std::string> files = {names.file};
  if (!is_present(folder / names.file)) {
    check(is_present(folder / names.index),
          "{} has neither {} nor {}; PyTorch .bin files are not read", folder.string(), names.file,
          names.index);
    files = safetensors_shards(folder / names.index);
  }
  StoredTensors tensors;
  for (const std::string& file : files) {
    for (const StoredTensor& tensor : read_safetensors(folder / file)) {
      check(tensors.emplace(tensor.name, tensor).second, "{}: duplicate tensor {}",
            (folder / file).string(), tensor.name);
    }
  }
  return tensors;
}

std::vector<std::string> safetensors_shards(const std::filesystem::path& index) {
  Header contents = read_json_file(index);
  const Header& places = contents["weight_map"];
  check(places.is_object(), "{} has no weight_map", index.string());
  std::set<std::string> shards;
  for (const Header& place : places) {
    const std::string name = place.is_string() ? place.get<std::string>() : "";
    check(!name.empty() && name.find('/') == std::string::npos,
          "{} names the shard '{}', which is not a file beside it", index.string(), name);
    shards.insert(name);
  }
  return {shards.begin(), shards.end()};
}

}  // namespace packdot
