// A folder of headerless arrays that manifest.json describes; docs/images.md has the format.
#include <algorithm>

#include "core/math.h"
#include "formats/catalog.h"
#include "io/flux/parts.h"
#include "io/input_file.h"
#include "io/json_fields.h"
#include "io/json_file.h"

namespace packdot::flux {
namespace {

namespace fs = std::filesystem;

/// The files of one tensor, each of which is one of its arrays.
class Files {
 public:
  explicit Files(fs::path folder) : folder_(std::move(folder)) {}

  std::span<const std::byte> map(const std::string& name) {
    const fs::path relative = fs::path(name).lexically_normal();
    check(relative.is_relative() && !relative.empty() && *relative.begin() != "..",
          "the file '{}' is not in the bundle's folder", name);
    return files_.emplace_back(map_input(folder_ / relative))->bytes();
  }

  std::span<const std::byte> map(const std::string& name, size_t size) {
    const std::span<const std::byte> bytes = map(name);
    check(bytes.size() == size, "{} has {} bytes, but its shape needs {}", name, bytes.size(),
          size);
    return bytes;
  }

  CheckpointTensor tensor(std::string name, std::vector<int64_t> shape,
                          const PackedMatrix& stored) const {
    const auto read = [stored, files = files_] {
      PackedMatrix matrix = stored;
      matrix.owner = std::shared_ptr<const void>(matrix.data.data(), [files](const void*) {
        for (const auto& file : files) file->release(file->bytes());
      });
      return matrix;
    };
    return {std::move(name), std::move(shape), std::string(format_info(stored.format).name),
            stored.nbytes(), read};
  }

 private:
  fs::path folder_;
  std::vector<std::shared_ptr<const MappedFile>> files_;
};

/// For a field that the shape already settles.
void expect_count(const Fields& fields, const char* key, size_t implied) {
  const auto wanted = static_cast<int64_t>(implied);
  const int64_t stated = fields.count(key, wanted);
  check(stated == wanted, "{} is {}, but the shape implies {}", key, stated, wanted);
}

/// The first of an entry's names that is one of the model's.
std::string name_of(const Fields& fields) {
  constexpr std::string_view kStarts[] = {"double_", "single_",  "img_in",
                                          "txt_in",  "time_in.", "final_layer."};
  for (const char* key : {"id", "name", "source_node"}) {
    const nlohmann::json* field = fields.find(key);
    if (field == nullptr || !field->is_string()) continue;
    const auto& name = field->get_ref<const std::string&>();
    if (std::ranges::any_of(kStarts, [&](auto start) { return name.starts_with(start); }))
      return name;
  }
  return {};
}

PackedMatrix map_q4(const Fields& fields, int64_t rows, int64_t cols, Files& files) {
  const Fields blocks = fields.object("matmul_nbits");
  PackedMatrix matrix = {.format = Format::Q4_ZP_T,
                         .rows = rows,
                         .cols = cols,
                         .group = static_cast<int>(blocks.count("block_size"))};
  const PackedSizes sizes = packed_sizes(matrix);
  expect_count(blocks, "groups_per_col", ceil_div(cols, matrix.group));
  expect_count(blocks, "packed_group_words", matrix.group / 8);
  const Fields q4 = fields.object("q4");
  expect_count(q4, "packed_u32_count", sizes.data / 4);
  expect_count(q4, "scale_count", sizes.scales / 2);
  expect_count(q4, "zero_point_count", sizes.zeros / 4);
  const bool alias = q4.find("packed_u32") == nullptr && q4.find("qweight_u32") != nullptr;
  matrix.data = files.map(q4.text(alias ? "qweight_u32" : "packed_u32"), sizes.data);
  matrix.scales = files.map(q4.text("scales_f16"), sizes.scales);
  matrix.zeros = files.map(q4.text("zero_points_u32"), sizes.zeros);
  return matrix;
}

PackedMatrix map_int8(const Fields& i8, int64_t rows, int64_t cols, Files& files) {
  PackedMatrix matrix = {.format = Format::W8A8, .rows = rows, .cols = cols};
  const PackedSizes sizes = packed_sizes(matrix);
  expect_count(i8, "k_words", ceil_div(cols, 4));
  expect_count(i8, "packed_u32_count", sizes.data / 4);
  expect_count(i8, "scale_count", rows);
  matrix.data = files.map(i8.text("packed_u32"), sizes.data);
  matrix.scales = files.map(i8.text("scales_f32"), sizes.scales);
  return matrix;
}

void add_linear(const fs::path& folder, const Fields& fields, const std::string& name,
                Checkpoint& checkpoint) {
  const int64_t rows = fields.object("shape").count("N");
  const int64_t cols = fields.object("shape").count("K");
  Files q4_files(folder);
  const PackedMatrix q4 = map_q4(fields, rows, cols, q4_files);
  checkpoint.tensors.push_back(q4_files.tensor(name + ".weight", {rows, cols}, q4));
  if (fields.find("i8_dp4a") == nullptr) return;
  Files i8_files(folder);
  const PackedMatrix i8 = map_int8(fields.object("i8_dp4a"), rows, cols, i8_files);
  checkpoint.tensors.push_back(i8_files.tensor(name + ".weight" + kInt8Copy, {rows, cols}, i8));
}

void add_norms(const fs::path& folder, const Fields& fields, const std::string& name,
               Checkpoint& checkpoint) {
  for (const std::string norm : {"query_norm", "key_norm"}) {
    Files files(folder);
    const auto bytes = files.map(fields.object("files").text((norm + "_scale_f16").c_str()));
    const PackedMatrix vector = {Format::F16, 1, std::ssize(bytes) / 2, bytes};
    validate(vector);
    checkpoint.tensors.push_back(
        files.tensor(fmt::format("{}.{}.scale", name, norm), {vector.cols}, vector));
  }
}

}  // namespace

Checkpoint open_bundle(const fs::path& folder) {
  const nlohmann::json manifest = read_json_file(folder / kManifest);
  Checkpoint checkpoint;
  const auto add_all = [&](const nlohmann::json& entries, const auto& add) {
    for (const nlohmann::json& entry : entries) {
      const Fields fields(entry);
      const std::string name = name_of(fields);
      if (!name.empty()) about(name, [&] { add(folder, fields, name, checkpoint); });
    }
  };
  about(kManifest, [&] {
    add_all(Fields(manifest).list("linears"), add_linear);
    add_all(Fields(manifest).object("constants").list("qk_norms"), add_norms);
  });
  return checkpoint;
}

}  // namespace packdot::flux
