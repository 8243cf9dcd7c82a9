// A folder of headerless arrays that manifest.json describes; docs/images.md has the format.
#include <algorithm>
#include <array>

#include "core/json_fields.h"
#include "core/math.h"
#include "formats/catalog.h"
#include "io/flux/parts.h"
#include "io/input_file.h"
#include "io/inputs.h"
#include "io/json_file.h"

namespace packdot::flux {
namespace {

namespace fs = std::filesystem;

FileRange open_array(const fs::path& folder, const std::string& name) {
  const fs::path relative = fs::path(name).lexically_normal();
  check(relative.is_relative() && !relative.empty() && *relative.begin() != "..",
        "the file '{}' is not in the bundle's folder", name);
  return open_input(folder / relative);
}

FileRange open_array(const fs::path& folder, const std::string& name, uint64_t size) {
  FileRange file = open_array(folder, name);
  check(file.size() == size, "{} has {} bytes, but its shape needs {}", name, file.size(), size);
  return file;
}

/// A matrix with a file for each of its arrays.
struct StoredMatrix {
  PackedMatrix like;
  FileRange data;
  FileRange scales;
  FileRange zeros;

  PackedMatrix read() const {
    const std::array arrays = {data.read(), scales.read(), zeros.read()};
    PackedMatrix matrix = like;
    matrix.data = arrays[0].bytes;
    matrix.scales = arrays[1].bytes;
    matrix.zeros = arrays[2].bytes;
    matrix.owner = std::make_shared<decltype(arrays)>(arrays);
    return matrix;
  }

  CheckpointTensor lazy(std::string name, std::vector<int64_t> shape) const {
    return {std::move(name), std::move(shape), std::string(format_info(like.format).name),
            data.size() + scales.size() + zeros.size(), [stored = *this] { return stored.read(); }};
  }
};

/// For a field that the shape already settles.
void expect_count(const Fields& fields, const char* key, uint64_t implied) {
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

StoredMatrix open_q4(const fs::path& folder, const Fields& fields, int64_t rows, int64_t cols) {
  const Fields blocks = fields.object("matmul_nbits");
  const PackedMatrix matrix = {.format = Format::Q4_ZP_T,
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
  return {matrix, open_array(folder, q4.text(alias ? "qweight_u32" : "packed_u32"), sizes.data),
          open_array(folder, q4.text("scales_f16"), sizes.scales),
          open_array(folder, q4.text("zero_points_u32"), sizes.zeros)};
}

StoredMatrix open_int8(const fs::path& folder, const Fields& i8, int64_t rows, int64_t cols) {
  const PackedMatrix matrix = {.format = Format::W8A8, .rows = rows, .cols = cols};
  const PackedSizes sizes = packed_sizes(matrix);
  expect_count(i8, "k_words", ceil_div(cols, 4));
  expect_count(i8, "packed_u32_count", sizes.data / 4);
  expect_count(i8, "scale_count", rows);
  return {matrix, open_array(folder, i8.text("packed_u32"), sizes.data),
          open_array(folder, i8.text("scales_f32"), sizes.scales)};
}

void add_linear(const fs::path& folder, const Fields& fields, const std::string& name,
                Checkpoint& checkpoint) {
  const int64_t rows = fields.object("shape").count("N");
  const int64_t cols = fields.object("shape").count("K");
  const StoredMatrix q4 = open_q4(folder, fields, rows, cols);
  checkpoint.tensors.push_back(q4.lazy(name + ".weight", {rows, cols}));
  if (fields.find("i8_dp4a") == nullptr) return;
  const StoredMatrix i8 = open_int8(folder, fields.object("i8_dp4a"), rows, cols);
  checkpoint.tensors.push_back(i8.lazy(name + ".weight" + kInt8Copy, {rows, cols}));
}

void add_norms(const fs::path& folder, const Fields& fields, const std::string& name,
               Checkpoint& checkpoint) {
  for (const std::string norm : {"query_norm", "key_norm"}) {
    const FileRange file =
        open_array(folder, fields.object("files").text((norm + "_scale_f16").c_str()));
    const auto size = static_cast<int64_t>(file.size() / 2);
    const StoredMatrix vector = {{Format::F16, 1, size}, file};
    validate(vector.read());
    checkpoint.tensors.push_back(vector.lazy(fmt::format("{}.{}.scale", name, norm), {size}));
  }
}

}  // namespace

Checkpoint open_bundle(const fs::path& folder) {
  const nlohmann::json manifest = read_json_file(folder / kManifest);
  Checkpoint checkpoint = {.inputs = hold_folder(folder)};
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
