#include "packdot/metadata.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "core/check.h"

namespace packdot {
namespace {

template <class T>
constexpr bool kIsNumber = std::is_arithmetic_v<T> && !std::is_same_v<T, bool>;

/// Nothing if an integer is wanted and cannot hold the value.
template <class To, class From>
std::optional<To> convert(From value) {
  if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
    if (!std::in_range<To>(value)) return std::nullopt;
  } else if constexpr (std::is_integral_v<To>) {
    if (value != std::trunc(value) || std::abs(value) >= 0x1p63) return std::nullopt;
  }
  return static_cast<To>(value);
}

template <class To, class From>
bool append(std::vector<To>& numbers, const From& value) {
  if constexpr (kIsNumber<From>) {
    const std::optional<To> number = convert<To>(value);
    if (number) numbers.push_back(*number);
    return number.has_value();
  }
  return false;
}

template <class To, class From>
bool append(std::vector<To>& numbers, const std::vector<From>& values) {
  return std::ranges::all_of(values, [&](const From& value) { return append(numbers, value); });
}

/// A scalar counts as an array of one.
template <class To>
std::optional<std::vector<To>> numbers_of(const Metadata& metadata, std::string_view key) {
  const Metadata::Value* value = metadata.find(key);
  if (value == nullptr) return std::nullopt;
  std::vector<To> numbers;
  check(std::visit([&](const auto& stored) { return append(numbers, stored); }, *value),
        "metadata key {} does not hold {}", key, std::is_integral_v<To> ? "integers" : "numbers");
  return numbers;
}

template <class To>
std::optional<To> number_of(const Metadata& metadata, std::string_view key) {
  const auto numbers = numbers_of<To>(metadata, key);
  if (!numbers) return std::nullopt;
  check(!numbers->empty() && std::equal(numbers->begin() + 1, numbers->end(), numbers->begin()),
        "metadata key {} must hold one value, not an array of different ones", key);
  return numbers->front();
}

template <class T>
const T* exactly(const Metadata& metadata, std::string_view key, std::string_view kind) {
  const Metadata::Value* value = metadata.find(key);
  check(value == nullptr || std::holds_alternative<T>(*value), "metadata key {} does not hold {}",
        key, kind);
  return std::get_if<T>(value);
}

template <class T>
std::optional<T> copy_of(const T* value) {
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

}  // namespace

size_t Metadata::index_of(std::string_view key) const {
  const size_t hash = std::hash<std::string_view>()(key);
  size_t i = 0;
  while (i < entries_.size() && (hashes_[i] != hash || entries_[i].first != key)) ++i;
  return i;
}

const Metadata::Value* Metadata::find(std::string_view key) const {
  const size_t i = index_of(key);
  return i == entries_.size() ? nullptr : &entries_[i].second;
}

void Metadata::set(std::string_view key, Value value) {
  check(!key.empty(), "a metadata key is empty");
  if (const size_t i = index_of(key); i < entries_.size()) {
    entries_[i].second = std::move(value);
    return;
  }
  hashes_.resize(entries_.size() + 1);
  hashes_.back() = std::hash<std::string_view>()(key);
  entries_.emplace_back(key, std::move(value));
}

void Metadata::erase(std::string_view key) {
  const size_t i = index_of(key);
  if (i == entries_.size()) return;
  entries_.erase(entries_.begin() + i);
  hashes_.erase(hashes_.begin() + i);
}

std::optional<int64_t> Metadata::integer(std::string_view key) const {
  return number_of<int64_t>(*this, key);
}

std::optional<double> Metadata::real(std::string_view key) const {
  return number_of<double>(*this, key);
}

std::optional<bool> Metadata::boolean(std::string_view key) const {
  return copy_of(exactly<bool>(*this, key, "true or false"));
}

std::optional<std::string> Metadata::text(std::string_view key) const {
  return copy_of(exactly<std::string>(*this, key, "a string"));
}

std::optional<std::vector<int64_t>> Metadata::integers(std::string_view key) const {
  return numbers_of<int64_t>(*this, key);
}

std::optional<std::vector<float>> Metadata::reals(std::string_view key) const {
  return numbers_of<float>(*this, key);
}

const std::vector<std::string>* Metadata::texts(std::string_view key) const {
  return exactly<std::vector<std::string>>(*this, key, "an array of strings");
}

}  // namespace packdot
