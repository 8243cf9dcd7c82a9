#include "text/jinja/print.h"

#include <algorithm>

#include "core/check.h"
#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/unicode.h"

namespace packdot::jinja {
namespace {

std::string number(const Value& value) {
  spend(4 * kStepCost);
  if (value.is_integral()) {
    return fmt::format("{}", value.integer());
  }
  const std::string digits = fmt::format("{}", value.real());
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

std::string python_escape(uint32_t code) {
  if (code == ' ' || is_visible(code)) {
    return {};
  }
  if (code <= 0xFF) {
    return fmt::format("\\x{:02x}", code);
  }
  return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string json_escape(uint32_t code, bool ensure_ascii) {
  if (code == '\b' || code == '\f') {
    return code == '\b' ? "\\b" : "\\f";
  }
  if (code >= ' ' && (code < 0x7F || !ensure_ascii)) {
    return {};
  }
  return code <= 0xFFFF
             ? fmt::format("\\u{:04x}", code)
             : fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
}

/// Writes a value as Python's repr does, or given a style as JSON.
class Writer {
 public:
  Writer(Text& out, const JsonStyle* json) : out_(out), json_(json) {}

  void write(const Value& value) {
    spend(kStepCost);
    switch (value.kind()) {
      case Kind::None: return either(U"None", U"null");
      case Kind::Boolean:
        return value.truthy() ? either(U"True", U"true") : either(U"False", U"false");
      case Kind::Integer:
      case Kind::Float: return append(out_, from_utf8(number(value)));
      case Kind::String: return quote(value.text());
      case Kind::List:
      case Kind::Tuple: return write_list(value);
      case Kind::Dict: return write_dict(value.dict());
      default: fail("cannot print {}", value.describe());
    }
  }

 private:
  void either(TextView python, TextView json) { append(out_, json_ != nullptr ? json : python); }

  void quote(const Text& text) {
    const bool single =
        json_ == nullptr && (text.find('\'') == Text::npos || text.find('"') != Text::npos);
    const TextView quote = single ? U"'" : U"\"";
    append(out_, quote);
    for (const char32_t c : text) {
      const uint32_t code = code_of(c);
      std::string escape;
      if (code == '\\' || code == quote[0]) {
        escape = {'\\', static_cast<char>(code)};
      } else if (const size_t i = std::u32string_view(U"\n\r\t").find(code); i != Text::npos) {
        escape = {'\\', "nrt"[i]};
      } else {
        escape = json_ != nullptr ? json_escape(code, json_->ensure_ascii) : python_escape(code);
      }
      spend(kStepCost / 4 * (1 + escape.size()));
      append(out_, escape.empty() ? Text(1, c) : from_utf8(escape, c & kVerbatim));
    }
    append(out_, quote);
  }

  void break_line() {
    if (json_ != nullptr && json_->indent) {
      append(out_, U"\n");
      for (int level = 0; level < depth_; ++level) {
        append(out_, *json_->indent);
      }
    }
  }

  template <class Entries, class Write>
  void write_entries(const Entries& entries, Write write_entry) {
    ++depth_;
    for (const auto& entry : entries) {
      if (&entry != entries.data()) {
        append(out_, json_ != nullptr ? TextView(json_->comma) : U", ");
      }
      break_line();
      write_entry(entry);
    }
    --depth_;
    if (!entries.empty()) {
      break_line();
    }
  }

  void write_list(const Value& value) {
    const bool tuple = value.is(Kind::Tuple);
    either(tuple ? U"(" : U"[", U"[");
    write_entries(value.list(), [&](const Value& element) { write(element); });
    either(tuple && value.list().size() == 1 ? U"," : U"", U"");
    either(tuple ? U")" : U"]", U"]");
  }

  void write_dict(Dict entries) {
    if (json_ != nullptr && json_->sort_keys) {
      std::ranges::stable_sort(entries, less, &Dict::value_type::first);
    }
    append(out_, U"{");
    write_entries(entries, [&](const auto& entry) {
      const bool as_is = json_ == nullptr || entry.first.is(Kind::String);
      write(as_is ? entry.first : Value(to_json(entry.first, {})));
      append(out_, json_ != nullptr ? TextView(json_->colon) : U": ");
      write(entry.second);
    });
    append(out_, U"}");
  }

  Text& out_;
  const JsonStyle* json_;
  int depth_ = 0;
};

}  // namespace

void print(const Value& value, Text& out) {
  if (value.is(Kind::String)) {
    append(out, value.text());
  } else if (value.defined()) {
    Writer(out, nullptr).write(value);
  }
}

Value to_string(const Value& value) {
  if (value.is(Kind::String)) {
    return value;
  }
  Text text;
  print(value, text);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  Writer(text, &style).write(value);
  return text;
}

}  // namespace packdot::jinja
