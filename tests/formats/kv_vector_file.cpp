#include "formats/kv_vector_file.h"

namespace packdot {

std::vector<KvVectorFile> KvVectorFile::all(Types types) {
  const std::vector<VectorFile> files =
      VectorFile::all("kv", {"attention", "shortlist", "packing", "policy", "cache"}, types);
  return {files.begin(), files.end()};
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
  for (const auto& [name, tensor] : tensors()) {
    if (name.starts_with(page + "."))
      arrays[name.substr(page.size() + 1)] = {tensor.shape, bytes(name)};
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

EscapeType escape_type_of(const std::string& name) {
  const std::map<std::string, EscapeType> types = {
      {"float16", EscapeType::F16}, {"float32", EscapeType::F32}, {"int8", EscapeType::Int8}};
  return types.at(name);
}

}  // namespace packdot
