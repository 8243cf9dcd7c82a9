#include "arguments.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>
#include <stdexcept>
#include <type_traits>

#include "support.h"

namespace packdot::cli {
namespace {

template <class T>
constexpr bool kIsList = false;
template <class T>
constexpr bool kIsList<std::vector<T>> = true;

/// What one value of a target is: the target itself, or what its optional or its list holds.
template <class T>
T item_of(T*);
template <class T>
T item_of(std::optional<T>*);
template <class T>
T item_of(std::vector<T>*);
template <class T>
using Item = decltype(item_of(std::declval<T*>()));

/// CLI11's own delimiter would drop empty items, and join the lists of an option that is repeated.
std::vector<std::string> items_of(const std::string& list) {
  std::vector<std::string> items = CLI::detail::split(list + ',', ',');
  for (std::string& item : items) CLI::detail::trim(item);
  return items;
}

/// Makes a validator see each item of a list, and keeps it out of --help.
template <class T>
CLI::Validator for_target(T* /*target*/, const CLI::Validator& validator) {
  if (!kIsList<T>) return validator.description("");
  const auto check_items = [validator](std::string& list) {
    std::vector<std::string> items = items_of(list);
    for (std::string& item : items) {
      if (std::string error = validator(item); !error.empty()) return error;
    }
    list = CLI::detail::join(items);
    return std::string();
  };
  return {check_items, ""};
}

/// All of the text, as a finite decimal number.
template <class T>
std::errc read_number(const std::string& text, T& value) {
  if constexpr (std::is_integral_v<T>) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    return end == text.data() + text.size() ? error : std::errc::invalid_argument;
  } else {  // Apple's from_chars reads only integers
    if (text.find_first_not_of("0123456789+-.eE") != text.npos) return std::errc::invalid_argument;
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    if (stream >> value && stream.eof()) return {};
    return stream.fail() && std::abs(value) > 1 ? std::errc::result_out_of_range
                                                : std::errc::invalid_argument;
  }
}

/// CLI11 alone would read 010 as eight, wrap -1 around in an unsigned number, and let nan through.
template <class T>
std::string to_decimal(std::string& text) {
  T value{};
  if (const std::errc error = read_number(text, value); error != std::errc()) {
    return fmt::format("must be {}, not '{}'",
                       error == std::errc::result_out_of_range ? "nearer to zero"
                       : std::is_unsigned_v<T>                 ? "a whole number from 0"
                       : std::is_integral_v<T>                 ? "a whole number"
                                                               : "a number",
                       text);
  }
  if (std::is_integral_v<T>) text = std::to_string(value);
  return {};
}

template <class T>
CLI::Option* add_value(CLI::App& app, const std::string& names, T* target) {
  using Value = Item<T>;
  const std::string kind = std::is_integral_v<Value>         ? "N"
                           : std::is_floating_point_v<Value> ? "X"
                                                             : "TEXT";
  CLI::Option* option = nullptr;
  if constexpr (kIsList<T>) {
    option = app.add_option_function<std::string>(names, [target](const std::string& list) {
      target->clear();
      for (const std::string& item : items_of(list)) {
        CLI::detail::lexical_cast(item, target->emplace_back());
      }
    });
    option->type_name(fmt::format("{0},{0},...", kind));
  } else {
    option =
        app.add_option_function<Value>(names, [target](const Value& value) { *target = value; });
    option->type_name(kind);
  }
  if constexpr (std::is_same_v<T, Value>) {
    // The help itself says what an empty text, a zero or a negative number stands for.
    if (*target > Value{}) option->default_str(fmt::format("{}", *target));
  }
  if constexpr (std::is_arithmetic_v<Value>) {
    option->transform(for_target(target, CLI::Validator(to_decimal<Value>, "")));
  }
  return option->nonpositional() ? option->take_last() : option->required();
}

CLI::Option* add_value(CLI::App& app, const std::string& names, bool* target) {
  return app.add_flag(names, *target);
}

}  // namespace

Option& Option::required() {
  option_->required();
  return *this;
}

Option& Option::range(double low, double high) {
  const auto limit = [&]<class T>(T* target) {
    if constexpr (std::is_floating_point_v<Item<T>>) {
      option_->check(for_target(target, CLI::Range(low, high)));
    } else if constexpr (std::is_signed_v<Item<T>>) {
      const int64_t most =
          std::isinf(high) ? std::numeric_limits<Item<T>>::max() : static_cast<int64_t>(high);
      option_->check(for_target(target, CLI::Range(static_cast<int64_t>(low), most)));
    } else {
      throw std::logic_error("only a signed number takes a range");
    }
  };
  std::visit(limit, target_);
  return *this;
}

Option& Option::choices(const std::vector<std::string>& names) {
  const CLI::IsMember member(names, CLI::ignore_case);
  std::visit([&](auto* target) { option_->transform(for_target(target, member)); }, target_);
  return *this;
}

Option& Option::needs(const Option& other) {
  option_->needs(other.option_);
  return *this;
}

Option& Option::excludes(const Option& other) {
  option_->excludes(other.option_);
  return *this;
}

bool Option::given() const { return option_->count() > 0; }

Arguments::Arguments(std::string command, std::string_view summary, std::vector<std::string> words)
    : app_(std::make_unique<CLI::App>(std::string(summary), std::move(command))),
      words_(std::move(words)) {}

Arguments::~Arguments() = default;

Option& Arguments::add(std::string_view names, Option::Target target, std::string_view help) {
  CLI::Option* option =
      std::visit([&](auto* value) { return add_value(*app_, std::string(names), value); }, target);
  return options_.emplace_back(option->description(std::string(help)), target);
}

Option& Arguments::add_repeatable(std::string_view names, std::vector<std::string>* target,
                                  std::string_view help) {
  // As a vector of CLI11's, it would take the words after it too, and split one like "[a,b]".
  const CLI::callback_t keep = [target](const CLI::results_t& values) {
    *target = values;
    return true;
  };
  CLI::Option* option = app_->add_option(std::string(names), keep, std::string(help));
  return options_.emplace_back(option->type_name("TEXT")->take_all(), target);
}

void Arguments::parse() {
  try {
    app_->parse(std::vector(words_.rbegin(), words_.rend()));
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app_->help());
    throw HelpShown();
  } catch (const CLI::ParseError& error) {
    throw UsageError(fmt::format("{} (see `{} --help`)", error.what(), app_->get_name()));
  }
}

bool Arguments::given(Option::Target target) const {
  return std::ranges::any_of(
      options_, [&](const Option& option) { return option.target_ == target && option.given(); });
}

void Arguments::warn_of(std::initializer_list<Option::Target> targets,
                        std::string_view when) const {
  for (const Option& option : options_) {
    if (!option.given() || std::ranges::count(targets, option.target_) == 0) continue;
    warn("{} does nothing {}", option.option_->get_name(), when);
  }
}

std::vector<std::pair<std::string, std::string>> Arguments::texts_given() const {
  std::vector<std::pair<std::string, std::string>> texts;
  for (const CLI::Option* option : app_->get_options()) {
    if (option->count() == 0 || option->get_lnames().empty()) continue;
    std::string name = option->get_lnames().front();
    std::ranges::replace(name, '-', '_');
    texts.emplace_back(name, option->results().back());
  }
  return texts;
}

// CLI11's subcommands would need the options of every command declared before any runs.
void Arguments::dispatch(std::span<const Command> commands) {
  const std::string command = app_->get_name();
  const std::string word = words_.empty() ? "" : words_.front();
  std::string names;
  std::string table;
  for (const auto& [name, summary, run] : commands) {
    if (name == word) {
      Arguments rest(command + " " + word, summary, {words_.begin() + 1, words_.end()});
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
        app_->get_description(), command, table);
    return;
  }
  const std::string cause =
      words_.empty() ? "a command is needed" : fmt::format("unknown command '{}'", word);
  throw UsageError(fmt::format("{}: choose from {} (see `{} --help`)", cause, names, command));
}

}  // namespace packdot::cli
