// The command line of one command. It hides CLI11, which is slow to compile.
#pragma once

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "packdot/error.h"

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

class Option {
 public:
  /// Where the value goes; what is there already is the default. A bool makes a flag, and a vector
  /// takes a list separated by commas.
  using Target =
      std::variant<bool*, int*, int64_t*, uint64_t*, float*, std::string*, std::optional<int>*,
                   std::optional<int64_t>*, std::optional<uint64_t>*, std::optional<float>*,
                   std::vector<int>*, std::vector<float>*, std::vector<std::string>*>;

  Option(std::string_view names, Target target, std::string_view help)
      : names_(names), target_(target), help_(help) {}

  Option& required();
  /// Makes a vector of strings take one whole value each time that the option is given.
  Option& repeatable();
  /// The least and the greatest number allowed.
  Option& range(double low, double high = std::numeric_limits<double>::infinity());

 private:
  friend class Arguments;

  void assign(std::string_view text);
  template <class T>
  void read(std::string_view text, T& target) const;
  template <class T>
  void read(std::string_view text, std::optional<T>& target) const;
  template <class T>
  T number(std::string_view text) const;

  std::string names_;
  Target target_;
  std::string help_;
  double low_ = -std::numeric_limits<double>::infinity();
  double high_ = std::numeric_limits<double>::infinity();
  bool required_ = false;
  bool repeatable_ = false;
  std::optional<std::string> text_;  ///< as it was given
};

class Arguments {
 public:
  /// `words` follow `command`, which is spelled as in "packdot bench".
  Arguments(std::string command, std::string_view summary, std::vector<std::string> words)
      : command_(std::move(command)), summary_(summary), words_(std::move(words)) {}

  /// `names` are as in "-p,--prompt". One with no dash, as in "MODEL", is positional and required.
  Option& add(std::string_view names, Option::Target target, std::string_view help);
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
  std::string command_;
  std::string summary_;
  std::vector<std::string> words_;
  std::deque<Option> options_;
};

}  // namespace packdot::cli
