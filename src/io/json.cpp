#include "packdot/json.h"

#include <algorithm>
#include <cfloat>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/check.h"
#include "io/json_file.h"

namespace packdot {

/// nlohmann's ordered objects search and copy as they grow, which takes minutes for some requests.
struct Json::Node {
  bool find_path(const Node* wanted, std::string& path) const {
    if (this == wanted) return true;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i].find_path(wanted, path)) continue;
      path.insert(0, keys.empty() ? fmt::format("[{}]", i) : fmt::format(".{:.100}", keys[i]));
      return true;
    }
    return false;
  }

  void dump(std::string& out) const {
    if (kind != Kind::List && kind != Kind::Object) {
      out += kind == Kind::Text ? quote(text) : text;
      return;
    }
    out += kind == Kind::List ? '[' : '{';
    for (size_t i = 0; i < parts.size(); ++i) {
      if (i > 0) out += ", ";
      if (kind == Kind::Object) out.append(quote(keys[i])).append(": ");
      parts[i].dump(out);
    }
    out += kind == Kind::List ? ']' : '}';
  }

  Kind kind = Kind::Null;
  std::string text;  ///< of a string; otherwise the spelling
  double number = 0;
  std::vector<Node> parts;
  std::vector<std::string> keys;
};

class Json::Builder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  Builder(Node& root, size_t size) : open_{&root}, size_(size) {}

  bool null() override { return add({Kind::Null, "null"}); }
  bool boolean(bool value) override { return add({Kind::Flag, value ? "true" : "false"}); }
  bool number_integer(int64_t value) override { return add_whole(value); }
  bool number_unsigned(uint64_t value) override { return add_whole(value); }
  bool number_float(double value, const std::string& spelling) override {
    std::string text = spelling;
    std::ranges::replace(text, ',', '.');  // the parser writes the locale's decimal point
    return add({Kind::Number, std::move(text), value});
  }
  bool string(std::string& value) override { return add({Kind::Text, std::move(value)}); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(Kind::Object); }
  bool start_array(size_t /*size*/) override { return open(Kind::List); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  bool key(std::string& name) override {
    open_.back()->keys.push_back(std::move(name));
    return true;
  }
  bool parse_error(size_t byte, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    check(byte <= size_, "{} is truncated: its JSON ends too soon", open_.front()->text);
    fail("{} is not valid JSON: see byte {}", open_.front()->text, byte);
  }

 private:
  bool add(Node node) {
    open_.back()->parts.push_back(std::move(node));
    return true;
  }
  bool add_whole(auto value) {
    return add({Kind::Number, std::to_string(value), static_cast<double>(value)});
  }
  bool open(Kind kind) {
    add({kind});
    open_.push_back(&open_.back()->parts.back());
    return true;
  }

  std::vector<Node*> open_;
  size_t size_;
};

Json::Json(std::string_view text, std::string_view source) {
  check_json_limits(text, source);
  // The parser takes a zero for the end.
  check(text.find('\0') == std::string_view::npos, "{} is not valid JSON: it holds a zero", source);
  const auto root = std::make_shared<Node>(Node{Kind::List, std::string(source)});
  Builder builder(*root, text.size());
  nlohmann::json::sax_parse(text, &builder);
  root_ = root;
  node_ = root->parts.data();
}

Json::Json(const Json& parent, const Node* node, std::string absent)
    : root_(parent.root_), node_(node), absent_(std::move(absent)) {}

std::optional<Json> Json::parse(std::string_view text) {
  try {
    return Json(text, "the JSON");
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string Json::quote(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Json::Kind Json::kind() const { return absent_.empty() ? node_->kind : Kind::Null; }

std::string Json::path() const {
  std::string path = absent_;
  root_->parts.front().find_path(node_, path);
  return path.starts_with('.') ? path.substr(1) : root_->text + path;
}

const Json::Node& Json::expect(Kind wanted, std::string_view name) const {
  if (!*this) fail("{} is missing", path());
  if (!is(wanted)) fail("{} must be {}", path(), name);
  return *node_;
}

Json Json::operator[](std::string_view key) const {
  if (*this) {
    const std::vector<std::string>& keys = expect(Kind::Object, "an object").keys;
    const auto last = std::find(keys.rbegin(), keys.rend(), key);
    if (last != keys.rend()) return {*this, &node_->parts[keys.rend() - last - 1]};
  }
  return {*this, node_, fmt::format("{}.{}", absent_, key)};
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  if (!*this) return items;
  for (const Node& part : expect(Kind::List, "a list").parts) items.push_back({*this, &part});
  return items;
}

std::vector<std::pair<std::string, Json>> Json::fields() const {
  std::vector<std::pair<std::string, Json>> fields;
  if (!*this) return fields;
  const Node& object = expect(Kind::Object, "an object");
  for (size_t i = 0; i < object.keys.size(); ++i)
    fields.emplace_back(object.keys[i], Json(*this, &object.parts[i]));
  return fields;
}

std::string Json::text() const { return expect(Kind::Text, "a string").text; }

int64_t Json::integer(int64_t least, int64_t most) const {
  const Node& node = expect(Kind::Number, "a whole number");
  int64_t value = 0;
  const char* const end = node.text.data() + node.text.size();
  const auto [stop, error] = std::from_chars(node.text.data(), end, value);
  bool whole = stop == end && error == std::errc();
  if (!whole && std::abs(node.number) < 0x1p53) {  // as in 2.0 or 1e3
    value = static_cast<int64_t>(node.number);
    whole = static_cast<double>(value) == node.number;
  }
  if (whole && value >= least && value <= most) return value;
  fail("{} must be a whole number from {} to {}, not {:.40}", path(), least, most, node.text);
}

std::string Json::dump() const {
  if (!*this) return "null";
  std::string out;
  node_->dump(out);
  return out;
}

void Json::read(bool& value) const { value = expect(Kind::Flag, "true or false").text == "true"; }

void Json::read(int& value) const { value = static_cast<int>(integer(INT32_MIN)); }

void Json::read(int64_t& value) const { value = integer(INT64_MIN, INT64_MAX); }

void Json::read(uint64_t& value) const {
  const std::string& text = expect(Kind::Number, "a whole number").text;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (stop != text.data() + text.size() || error != std::errc()) value = as<int64_t>();
}

void Json::read(double& value) const { value = expect(Kind::Number, "a number").number; }

void Json::read(float& value) const {
  if (std::abs(as<double>()) > FLT_MAX) fail("{} is too large", path());
  value = static_cast<float>(as<double>());
}

void Json::read(std::string& value) const { value = text(); }

void Json::read(std::vector<std::string>& value) const {
  if (is(Kind::Text)) return value.push_back(text());
  expect(Kind::List, "a string or a list of them");
  for (const Json& item : items()) value.push_back(item.text());
}

}  // namespace packdot
