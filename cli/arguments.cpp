#include "arguments.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <type_traits>

#include "support.h"

namespace packdot::cli {
namespace {

/// What --help shows beside an option: the kind of its value and any default.
struct Describe {
  std::string operator()(const std::vector<int>*) const { return "N,N,..."; }
  std::string operator()(const std::vector<float>*) const { return "X,X,..."; }
  std::string operator()(const std::vector<std::string>*) const { return "TEXT,TEXT,..."; }
  std::string operator()(const std::string* text) const {
    return text->empty() ? "TEXT" : "TEXT=" + *text;
  }
  template <class T>
  std::string operator()(const std::optional<T>*) const {
    return std::is_integral_v<T> ? "N" : "X";
  }
  template <class T>
  std::string operator()(const T* number) const {
    const char* kind = std::is_integral_v<T> ? "N" : "X";
    return *number > T{} ? fmt::format("{}={}", kind, *number) : kind;
  }
};

}  // namespace

Option& Option::required() {
  required_ = true;
  return *this;
}

Option& Option::repeatable() {
  repeatable_ = true;
  return *this;
}

Option& Option::range(double low, double high) {
  low_ = low;
  high_ = high;
  return *this;
}

/// Stricter than CLI11, which reads 010 as eight and lets nan through.
template <class T>
T Option::number(std::string_view text) const {
  const auto refuse = [&](std::string_view expected) {
    throw UsageError(fmt::format("{} must be {}, not '{}'", names_, expected, text));
  };
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const auto real = static_cast<double>(value);
  if (error == std::errc::result_out_of_range) refuse("nearer to zero");
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(real)) {
    refuse(std::is_unsigned_v<T>   ? "a whole number from 0"
           : std::is_integral_v<T> ? "a whole number"
                                   : "a number");
  }
  if (real < low_) refuse(fmt::format("at least {}", low_));
  if (real > high_) refuse(fmt::format("at most {}", high_));
  return value;
}

template <class T>
void Option::read(std::string_view text, T& target) const {
  if constexpr (std::is_same_v<T, bool>) {
    target = text != "false" && text != "0";
  } else if constexpr (std::is_same_v<T, std::string>) {
    target = text;
  } else if constexpr (std::is_arithmetic_v<T>) {
    target = number<T>(text);
  } else {
    target.clear();
    for (size_t start = 0, end = 0; start <= text.size(); start = end + 1) {
      end = std::min(text.find(',', start), text.size());
      read(CLI::detail::trim_copy(std::string(text, start, end - start)), target.emplace_back());
    }
  }
}

template <class T>
void Option::read(std::string_view text, std::optional<T>& target) const {
  target = number<T>(text);
}

void Option::assign(std::string_view text) {
  text_ = text;
  if (repeatable_) {
    std::get<std::vector<std::string>*>(target_)->emplace_back(text);
  } else {
    std::visit([&](auto* target) { read(text, *target); }, target_);
  }
}

Option& Arguments::add(std::string_view names, Option::Target target, std::string_view help) {
  Option& option = options_.emplace_back(names, target, help);
  return names.starts_with('-') ? option : option.required();
}

void Arguments::parse() {
  CLI::App app(summary_, command_);
  for (Option& option : options_) {
    CLI::callback_t assign = [&option](const CLI::results_t& values) {
      for (const std::string& value : values) option.assign(value);
      return true;
    };
    CLI::Option* added = app.add_option(option.names_, assign, option.help_);
    added->required(option.required_);
    if (std::holds_alternative<bool*>(option.target_)) {
      added->expected(0);
    } else {
      added->type_name(option.repeatable_ ? "TEXT" : std::visit(Describe(), option.target_));
    }
    if (option.repeatable_) {
      added->take_all();
    } else if (added->nonpositional()) {
      added->take_last();
    }
  }
  try {
    app.parse(std::vector(words_.rbegin(), words_.rend()));
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    throw HelpShown();
  } catch (const CLI::ParseError& error) {
    throw UsageError(fmt::format("{} (see `{} --help`)", error.what(), command_));
  }
}

bool Arguments::given(Option::Target target) const {
  return std::ranges::any_of(
      options_, [&](const Option& option) { return option.target_ == target && option.text_; });
}

void Arguments::warn_of(std::initializer_list<Option::Target> targets,
                        std::string_view when) const {
  for (const Option& option : options_) {
    if (!option.text_ || std::ranges::count(targets, option.target_) == 0) continue;
    warn("{} does nothing {}", option.names_.substr(option.names_.find("--")), when);
  }
}

std::vector<std::pair<std::string, std::string>> Arguments::texts_given() const {
  std::vector<std::pair<std::string, std::string>> texts;
  for (const Option& option : options_) {
    const size_t dashes = option.names_.find("--");
    if (!option.text_ || dashes == std::string::npos) continue;
    std::string name = option.names_.substr(dashes + 2);
    std::ranges::replace(name, '-', '_');
    texts.emplace_back(name, *option.text_);
  }
  return texts;
}

void Arguments::dispatch(std::span<const Command> commands) {
  const std::string word = words_.empty() ? "" : words_.front();
  std::string names;
  std::string table;
  for (const auto& [name, summary, run] : commands) {
    if (name == word) {
      Arguments rest(command_ + " " + word, summary, {words_.begin() + 1, words_.end()});
      run(rest);
      return;
    }
    names += fmt::format("{}{}", names.empty() ? "" : ", ", name);
    table += fmt::format("  {:<12}{}\n", name, summary);
  }
  if (word == "-h" || word == "--help" || word == "help") {
    fmt::print(
        "{0}\nUsage: {1} COMMAND [OPTIONS]\n\nCommands:\n{2}\n`{1} COMMAND --help` lists a "
        "command's options.\n",
        summary_, command_, table);
    return;
  }
  const std::string cause =
      words_.empty() ? "a command is needed" : fmt::format("unknown command '{}'", word);
  throw UsageError(fmt::format("{}: choose from {} (see `{} --help`)", cause, names, command_));
}

}  // namespace packdot::cli
