// The command line of one command. It hides CLI11, which is slow to compile.
#pragma once

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "packdot/error.h"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace packdot::cli {

/// Ends the program with status 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// Ends the program with status 0.
struct HelpShown {};

class Arguments;

/// `run` declares its arguments, calls Arguments::parse, and then does the work.
struct Command {
  std::string_view name;
  std::string_view summary;
  void (*run)(Arguments&);
};

/// One of CLI11's options, and the variable that it fills.
class Option {
 public:
  /// Where the value goes; what is there already is the default. A bool makes a flag, and a vector
  /// takes a list separated by commas.
  using Target =
      std::variant<bool*, int*, int64_t*, uint64_t*, float*, std::string*, std::optional<int>*,
                   std::optional<int64_t>*, std::optional<uint64_t>*, std::optional<float>*,
                   std::vector<int>*, std::vector<float>*, std::vector<std::string>*>;

  Option(CLI::Option* option, Target target) : option_(option), target_(target) {}

  Option& required();
  /// The least and the greatest number allowed.
  Option& range(double low, double high = std::numeric_limits<double>::infinity());
  /// The names allowed, in any letter case. The target gets them as they are spelled here.
  Option& choices(const std::vector<std::string>& names);
  Option& needs(const Option& other);
  Option& excludes(const Option& other);

 private:
  friend class Arguments;

  bool given() const;

  CLI::Option* option_;
  Target target_;
};

class Arguments {
 public:
  /// `words` follow `command`, which is spelled as in "packdot bench".
  Arguments(std::string command, std::string_view summary, std::vector<std::string> words);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments();

  /// `names` are as in "-p,--prompt". One with no dash, as in "MODEL", is positional and required.
  /// An option that is given twice takes the last value.
  Option& add(std::string_view names, Option::Target target, std::string_view help);
  /// An option that adds one whole value each time that it is given.
  Option& add_repeatable(std::string_view names, std::vector<std::string>* target,
                         std::string_view help);
  /// Fills the targets, or throws UsageError or HelpShown.
  void parse();
  /// Whether the option with this target was on the command line.
  bool given(Option::Target target) const;
  /// Warns of each of these that was, and does nothing `when`, as in "without --chat".
  void warn_of(std::initializer_list<Option::Target> targets, std::string_view when) const;
  /// The options that were, by their long names with underscores for dashes.
  std::vector<std::pair<std::string, std::string>> texts_given() const;

  /// In place of `parse`: runs the command that the first word names.
  void dispatch(std::span<const Command> commands);

 private:
  std::unique_ptr<CLI::App> app_;
  std::vector<std::string> words_;
  std::deque<Option> options_;
};

}  // namespace packdot::cli
