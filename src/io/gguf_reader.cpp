#include "io/gguf_reader.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <type_traits>
#include <unordered_set>

#include "core/check.h"
#include "core/floats.h"
#include "core/math.h"
#include "io/gguf_split.h"
#include "io/gguf_types.h"

namespace packdot {
namespace {

static_assert(std::endian::native == std::endian::little, "model files are read in place");

// Several times what real models need, and little enough to refuse a bad file quickly.
constexpr uint64_t kMostKeys = 4096;
constexpr int64_t kMostParts = 1024;
constexpr uint64_t kMostTensors = 1 << 16;        // in all parts together
constexpr uint64_t kMostArrayElements = 1 << 22;  // in all arrays together
constexpr uint64_t kMostHeaderBytes = 64 << 20;

class HeaderReader {
 public:
  explicit HeaderReader(const FileRange& file)
      : file_size_(file.size()), start_(file.slice(0, kMostHeaderBytes).read()) {}

  std::string_view start() const { return as_text(start_.bytes); }
  uint64_t position() const { return position_; }
  /// Whether the last `take` failed for the end of the file.
  bool cut_short() const { return cut_short_; }

  std::span<const std::byte> take(uint64_t size) {
    cut_short_ = size > file_size_ - position_;
    check(!cut_short_, "the file is truncated or corrupt: its header goes on past its end");
    check(size <= kMostHeaderBytes - position_, "the header is larger than {} MiB",
          kMostHeaderBytes >> 20);
    position_ += size;
    return start_.bytes.subspan(position_ - size, size);
  }

  std::string_view read_text() { return as_text(take(read<uint64_t>())); }

  template <class T>
  T read() {
    if constexpr (std::is_same_v<T, std::string>) {
      return std::string(read_text());
    } else if constexpr (std::is_same_v<T, bool>) {
      return read<uint8_t>() != 0;
    } else {
      return load_unaligned<T>(take(sizeof(T)).data());
    }
  }

  /// Unless it is to `keep` the value, it only checks it, and takes no memory.
  Metadata::Value read_value(bool keep) {
    const auto id = read<uint32_t>();
    const bool array = id == gguf::kArrayId;
    return read_value<0>(array ? read<uint32_t>() : id, array, keep);
  }

 private:
  template <uint32_t kKind>
  Metadata::Value read_value(uint32_t id, bool array, bool keep) {
    if constexpr (kKind < gguf::kScalarKinds) {
      using T = std::variant_alternative_t<kKind, Metadata::Value>;
      if (id != gguf::value_id(kKind)) return read_value<kKind + 1>(id, array, keep);
      const uint64_t count = array ? read_count() : 1;
      if (keep) return array ? Metadata::Value(read_array<T>(count)) : Metadata::Value(read<T>());
      for (uint64_t i = 0; i < count; ++i) take(std::is_class_v<T> ? read<uint64_t>() : sizeof(T));
      return {};
    } else {
      check(id != gguf::kArrayId, "nested arrays are not supported");
      fail("unknown value type {}", id);
    }
  }

  uint64_t read_count() {
    const auto count = read<uint64_t>();
    check(count <= kMostArrayElements - array_elements_,
          "an array of {} passes the limit of {} elements in all", count, kMostArrayElements);
    array_elements_ += count;
    return count;
  }

  template <class T>
  std::vector<T> read_array(uint64_t count) {
    std::vector<T> values;
    values.reserve(count);
    for (uint64_t i = 0; i < count; ++i) values.push_back(read<T>());
    return values;
  }

  uint64_t file_size_;
  FileBytes start_;
  uint64_t position_ = 0;
  uint64_t array_elements_ = 0;
  bool cut_short_ = false;
};

struct Record {
  std::string name;
  std::vector<int64_t> shape;
  uint32_t type_id = 0;
  uint64_t offset = 0;
  FileRange room;  ///< up to the next tensor or the end of the file
};

/// One file, before the types of its tensors are settled.
struct Part {
  std::string path;
  Metadata metadata;
  int64_t alignment = 0;
  std::vector<Record> records;
};

void read_preamble(HeaderReader& reader) {
  const std::string_view file = reader.start();
  check(file.substr(std::min<size_t>(8, file.size()), 2) != "{\"",
        "this is a safetensors file; give the folder that holds it and its config.json");
  check(file.starts_with(gguf::kMagic), "not a GGUF file");
  reader.take(gguf::kMagic.size());
  const auto version = reader.read<uint32_t>();
  check(version == 0 || (version & 0xFFFF) != 0, "big-endian (byte-swapped) GGUF is not supported");
  check(version == 2 || version == 3, "GGUF version {} is not supported, only 2 and 3", version);
}

Record read_record(HeaderReader& reader) {
  const std::string_view name = reader.read_text();
  const size_t most =
      gguf::kMostNameBytes + (name.starts_with(kDiffusionPrefix) ? kDiffusionPrefix.size() : 0);
  check(!name.empty() && name.size() <= most, "a tensor's name has {} bytes, not 1 to {}",
        name.size(), most);
  Record record{std::string(name)};
  about("tensor " + record.name, [&] {
    const auto rank = reader.read<uint32_t>();
    check(rank <= gguf::kMostRank, "its rank is {}, above {}", rank, gguf::kMostRank);
    for (uint32_t i = 0; i < rank; ++i) {
      record.shape.insert(record.shape.begin(), reader.read<int64_t>());
    }
    element_count(record.shape);
    record.type_id = reader.read<uint32_t>();
    record.offset = reader.read<uint64_t>();
  });
  return record;
}

void assign_rooms(std::vector<Record>& records, const FileRange& data, int64_t alignment) {
  for (size_t i = 0; i < records.size(); ++i) {
    const auto& [name, shape, type_id, offset, room] = records[i];
    check(offset % alignment == 0, "tensor {}: its offset {} is not a multiple of the alignment {}",
          name, offset, alignment);
    check(i == 0 ? offset == 0 : offset >= records[i - 1].offset,
          "tensor {}: its offset {} is out of order", name, offset);
    check(offset <= data.size(), "the file is truncated: it ends before tensor {}", name);
    records[i].room = data.slice(offset);
    if (i > 0) records[i - 1].room = records[i - 1].room.slice(0, offset - records[i - 1].offset);
  }
}

/// With no `metadata`, it only checks them.
void read_entries(HeaderReader& reader, uint64_t count, Metadata* metadata) {
  std::unordered_set<std::string_view> keys;
  for (uint64_t i = 0; i < count; ++i) {
    const std::string_view key = reader.read_text();
    const std::string subject = fmt::format("metadata key {}", key.substr(0, 200));
    check(keys.insert(key).second, "duplicate {}", subject);
    Metadata::Value value = about(subject, [&] { return reader.read_value(metadata != nullptr); });
    if (metadata != nullptr) metadata->set(key, std::move(value));
  }
}

void read_header(HeaderReader& reader, Part& part) {
  read_preamble(reader);
  const auto tensors = reader.read<uint64_t>();
  const auto keys = reader.read<uint64_t>();
  check(tensors <= kMostTensors, "{} tensors are above the limit of {}", tensors, kMostTensors);
  check(keys <= kMostKeys, "{} metadata keys are above the limit of {}", keys, kMostKeys);
  // Metadata takes several times its size in memory, so the whole header is checked first.
  HeaderReader again = reader;
  read_entries(reader, keys, nullptr);
  for (uint64_t i = 0; i < tensors; ++i) part.records.push_back(read_record(reader));
  read_entries(again, keys, &part.metadata);
}

Part read_part(const std::string& path) {
  Part part{path};
  const FileRange file = open_input(path);
  about(path, [&] {
    HeaderReader reader(file);
    read_header(reader, part);
    part.alignment = gguf::alignment(part.metadata);
    const uint64_t start = round_up(static_cast<int64_t>(reader.position()), part.alignment);
    assign_rooms(part.records, file.slice(start), part.alignment);
  });
  return part;
}

std::vector<Part> read_parts(const std::string& path) {
  std::vector<Part> parts;
  parts.push_back(read_part(path));
  const int64_t count = parts[0].metadata.integer("split.count").value_or(1);
  if (count <= 1) return parts;
  check(count <= kMostParts, "{}: {} parts are above the limit of {}", path, count, kMostParts);

  const std::optional<SplitName> name = SplitName::parse(path);
  check(name && name->count == count,
        "{} is one of {} parts, whose names must end as in -00001-of-{:05}.gguf", path, count,
        count);
  parts.clear();
  size_t tensors = 0;
  for (int64_t i = 0; i < count; ++i) {
    const std::string part_path = name->part(i);
    check(is_present(part_path), "part {} of {} is missing: {}", i + 1, count, part_path);
    Metadata& metadata = parts.emplace_back(read_part(part_path)).metadata;
    check(metadata.integer("split.no") == i && metadata.integer("split.count") == count,
          "{} is not part {} of {}, as its name says", part_path, i + 1, count);
    if (i > 0) metadata = {};
    tensors += parts.back().records.size();
    check(tensors <= kMostTensors, "{}: its parts pass the limit of {} tensors", path,
          kMostTensors);
  }
  return parts;
}

bool fills(uint64_t nbytes, const Record& record, int64_t alignment) {
  return nbytes <= record.room.size() && record.room.size() - nbytes < uint64_t(alignment);
}

/// Whether the first blocks, read in one of the layouts of id 42, are what a ternary quantiser
/// emits: a finite scale that is not negative, and no code 3. Too few blocks prove nothing.
bool looks_ternary(const FileRange& data, int64_t elements, Format layout) {
  constexpr int64_t kSampleElements = 256 * 128;
  if (elements < kSampleElements) return false;
  const FormatInfo& info = format_info(layout);
  const bool scale_last = layout == Format::TQ2_0_G128;
  const size_t code_bytes = info.block_elements / 4;
  const int64_t blocks = kSampleElements / info.block_elements;
  const FileBytes sample = data.slice(0, blocks * info.block_bytes).read();
  for (int64_t i = 0; i < blocks; ++i) {
    const auto block = sample.bytes.subspan(i * info.block_bytes, info.block_bytes);
    if (load_unaligned<uint16_t>(&block[scale_last ? code_bytes : 0]) >= 0x7C00) return false;
    for (const std::byte codes : scale_last ? block.first(code_bytes) : block.last(code_bytes)) {
      if ((codes & (codes >> 1) & std::byte{0x55}) != std::byte{0}) return false;
    }
  }
  return true;
}

bool marked_scale_last(const Metadata& metadata) {
  const auto* version = std::get_if<std::string>(metadata.find(gguf::kVersionKey));
  return (version != nullptr && *version == gguf::kScaleLastMark) ||
         metadata.find("llm.block_count") != nullptr;
}

/// Which of its three meanings id 42 has: the size of the largest such tensor gives the group, and
/// the metadata says where the scale is, unless the blocks themselves show otherwise.
Format shared_ternary_format(const std::vector<Part>& parts) {
  const Part* home = nullptr;
  const Record* largest = nullptr;
  int64_t elements = 0;
  for (const Part& part : parts) {
    for (const Record& record : part.records) {
      if (record.type_id == gguf::kSharedTernaryId && element_count(record.shape) > elements) {
        std::tie(home, largest, elements) = std::tuple(&part, &record, element_count(record.shape));
      }
    }
  }
  if (largest == nullptr) return Format::Q2_0;

  using enum Format;
  std::vector<Format> layouts = {Q2_0, PQ2_0, TQ2_0_G128};
  if (marked_scale_last(parts[0].metadata)) std::ranges::reverse(layouts);
  std::erase_if(layouts, [&](Format layout) {
    const FormatInfo& info = format_info(layout);
    return !fills(elements / info.block_elements * info.block_bytes, *largest, home->alignment);
  });
  check(!layouts.empty(),
        "{}: the file is truncated or corrupt: tensor {} has {} bytes, which fits no layout of "
        "type 42",
        home->path, largest->name, largest->room.size());

  // Tools that rewrite metadata can lose the mark, and a large alignment can hide the size.
  const auto sensible = std::ranges::find_if(
      layouts, [&](Format layout) { return looks_ternary(largest->room, elements, layout); });
  return sensible != layouts.end() ? *sensible : layouts.front();
}

StoredTensor locate(const Part& part, const Record& record, Format shared_ternary) {
  const gguf::TensorType type = record.type_id == gguf::kSharedTernaryId
                                    ? gguf::tensor_type(shared_ternary)
                                    : gguf::tensor_type(record.type_id);
  const uint64_t nbytes = type.block_bytes > 0 ? type.nbytes(record.shape) : record.room.size();
  if (&record == &part.records.back()) {
    check(nbytes <= record.room.size(),
          "the file is truncated: it has {} of this tensor's {} bytes", record.room.size(), nbytes);
  } else {
    check(fills(nbytes, record, part.alignment), "as {} it takes {} bytes, but its offsets give {}",
          type.name, nbytes, record.room.size());
  }
  return {record.name, record.shape, std::string(type.name), type.format,
          record.room.slice(0, nbytes)};
}

}  // namespace

std::optional<GgufFile> peek_gguf(const std::filesystem::path& path) {
  const FileRange file(path);
  if (file.size() < gguf::kMagic.size()) return std::nullopt;
  HeaderReader reader(file);
  Part part;
  try {
    read_header(reader, part);
  } catch (const Error&) {
    if (reader.cut_short()) return std::nullopt;
    throw;
  }
  GgufFile result{std::move(part.metadata)};
  for (const Record& record : part.records) {
    const gguf::TensorType type =
        about("tensor " + record.name, [&] { return gguf::tensor_type(record.type_id); });
    result.tensors.push_back({record.name, record.shape, std::string(type.name), type.format});
  }
  return result;
}

GgufFile read_gguf(const std::filesystem::path& path) {
  std::vector<Part> parts = read_parts(path);
  const Format shared_ternary = shared_ternary_format(parts);
  GgufFile result{std::move(parts[0].metadata)};
  std::unordered_set<std::string_view> names;
  for (const Part& part : parts) {
    for (const Record& record : part.records) {
      check(names.insert(record.name).second, "{}: duplicate tensor {}", part.path, record.name);
      result.tensors.push_back(about(fmt::format("{}: tensor {}", part.path, record.name),
                                     [&] { return locate(part, record, shared_ternary); }));
    }
  }
  const int64_t found = std::ssize(result.tensors);
  const int64_t promised = result.metadata.integer("split.tensors.count").value_or(found);
  check(parts.size() == 1 || found == promised, "{}: its parts hold {} tensors, not {}",
        path.string(), found, promised);
  for (const char* key : {"split.no", "split.count", "split.tensors.count"}) {
    result.metadata.erase(key);
  }
  return result;
}

}  // namespace packdot
