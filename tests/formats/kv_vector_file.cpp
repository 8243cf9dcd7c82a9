#include "formats/kv_vector_file.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "core/floats.h"
#include "io/safetensors.h"

namespace packdot {

KvVectorFile::KvVectorFile(const std::filesystem::path& path) : name_(path.filename().string()) {
  for (const StoredTensor& tensor : read_safetensors(path)) tensors_[tensor.name] = tensor;
  const MappedFile file(path);
  const auto header = file.bytes().subspan(8, load_unaligned<uint64_t>(file.bytes().data()));
  nlohmann::json::parse(as_text(header)).at("__metadata__").get_to(metadata_);
}

std::vector<KvVectorFile> KvVectorFile::all(std::initializer_list<std::string_view> types) {
  const char* chosen = std::getenv("PACKDOT_VECTORS");
  const auto root =
      std::filesystem::path(chosen != nullptr ? chosen : PACKDOT_DEFAULT_VECTORS) / "kv";
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file() || entry.file_size() <= 8) continue;
    const MappedFile file(entry);
    if (file.bytes()[7] == std::byte{0} && file.bytes()[8] == std::byte{'{'}) paths.insert(entry);
  }
  check(!paths.empty(), "there are no vectors in {}", root.string());
  const std::set<std::string> known = {"attention", "shortlist", "packing", "policy", "cache"};
  std::vector<KvVectorFile> files;
  for (const std::filesystem::path& path : paths) {
    KvVectorFile file(path);
    const std::string type = file.metadata_.at("type");
    check(known.contains(type), "{} has the unknown type {}", path.string(), type);
    if (std::ranges::count(types, type) > 0) files.push_back(std::move(file));
  }
  return files;
}

nlohmann::json KvVectorFile::json(const std::string& key) const {
  return nlohmann::json::parse(metadata_.at(key));
}

std::vector<float> KvVectorFile::floats(const std::string& name) const {
  const StoredTensor& tensor = tensors_.at(name);
  check(tensor.type == "f16" || tensor.type == "f32", "{} is {}", name, tensor.type);
  return floats_of(tensor.data, tensor.type == "f16" ? DType::F16 : DType::F32);
}

std::vector<std::string> KvVectorFile::page_names(PageKind kind) const {
  std::vector<std::string> names;
  for (int64_t head = 0; head < number("heads"); ++head) {
    for (int64_t page = 0; page < number("pages"); ++page) {
      names.push_back(fmt::format("{}.{}.{}", kind == PageKind::Key ? 'k' : 'v', head, page));
    }
  }
  return names;
}

PageHeader KvVectorFile::header(const std::string& page) const {
  const nlohmann::json fields = json(page + ".header");
  PageFormat format = parse_page_format(fields.at("mode_default").get<std::string>());
  format.bits = fields.at("bits");
  format.group = fields.at("group_size");
  format.symmetric = fields.at("quant_scheme") == "symmetric";
  if (fields.at("layout") == "token_major") format.order = PayloadOrder::TokenMajor;
  format.escape = escape_type_of(fields.at("escape_dtype"));
  format.basis =
      parse_page_format("project:" + fields.at("project_basis").get<std::string>()).basis;
  return {.shape = {format, fields.at("token_count"), fields.at("head_dim")},
          .kind = fields.at("kind") == "K" ? PageKind::Key : PageKind::Value,
          .token_start = fields.at("token_start"),
          .layer = fields.at("layer_id"),
          .kv_head = fields.at("kv_head_id")};
}

KvPage KvVectorFile::page(const std::string& page, const SharedBasis& basis) const {
  PageArrays arrays;
  for (const auto& [name, tensor] : tensors_) {
    if (name.starts_with(page + "."))
      arrays[name.substr(page.size() + 1)] = {tensor.shape, tensor.data};
  }
  arrays.erase("dense");
  return KvPage::from_arrays(header(page), arrays, basis);
}

std::vector<float> KvVectorFile::input(const std::string& page, int64_t first,
                                       int64_t tokens) const {
  const std::string name = page.substr(0, 1) + "_in";
  const std::vector<float> all = floats(name);
  const int64_t cols = shape(name).at(2);
  check(first + tokens <= shape(name)[1], "{} lies outside {}", page, name);
  const auto rows =
      row_of(all, number("heads"), std::stoi(page.substr(2))).subspan(first * cols, tokens * cols);
  return {rows.begin(), rows.end()};
}

std::vector<float> floats_of(std::span<const std::byte> bytes, DType type) {
  std::vector<float> values(bytes.size() / size_of(type));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = load_float(bytes.data(), type, i);
  return values;
}

EscapeType escape_type_of(const std::string& name) {
  const std::map<std::string, EscapeType> types = {
      {"float16", EscapeType::F16}, {"float32", EscapeType::F32}, {"int8", EscapeType::Int8}};
  return types.at(name);
}

}  // namespace packdot
