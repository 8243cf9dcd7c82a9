// What every C function does on its way in and out.
//
// A struct that can grow has no padding at its end, where a later field would meet an older
// caller's stray bytes. Its `reserved` fields see to that.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/check.h"
#include "packdot/device.h"
#include "packdot/packdot.h"

namespace packdot::capi {

/// A refusal with a status of its own.
struct Misuse : Error {
  Misuse(packdot_status status, const std::string& message) : Error(message), status(status) {}

  packdot_status status;
};

template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (condition) return;
  throw Misuse(PACKDOT_INVALID_ARGUMENT, fmt::format(format, std::forward<Args>(args)...));
}

/// Turns the exception that is being handled into this thread's last error.
packdot_status record_failure() noexcept;

/// Sends warnings to this thread's handler, if it has set one.
std::optional<WarningScope> warning_scope();

template <class Work>
packdot_status guarded(Work work) noexcept {
  try {
    const std::optional<WarningScope> scope = warning_scope();
    work();
    return PACKDOT_OK;
  } catch (...) {
    return record_failure();
  }
}

template <class T>
T& deref(T* pointer, std::string_view name) {
  require(pointer != nullptr, "{} is null", name);
  return *pointer;
}

inline std::string_view text_of(const char* text, std::string_view name) {
  return &deref(text, name);
}

template <class T>
std::span<T> span_of(T* first, size_t count, std::string_view name) {
  return {count == 0 ? first : &deref(first, name), count};
}

/// Makes a handle from what `make` returns, or leaves null.
template <class Handle, class Make>
packdot_status created(Handle** out, Make make) noexcept {
  return guarded([&] {
    deref(out, "the place for the result") = nullptr;
    *out = new Handle{make()};
  });
}

/// How many bytes of a caller's struct this release knows.
size_t known_size(const void* given, size_t own, std::string_view name);

/// A caller's struct as this release defines it. Fields that the caller lacks are zeros, and one
/// that this release lacks must be zero.
template <class Struct>
Struct read(const Struct* given, std::string_view name) {
  Struct whole{};
  const size_t size = known_size(&deref(given, name), sizeof(Struct), name);
  const auto bytes = std::span(reinterpret_cast<const unsigned char*>(given), given->size);
  require(std::ranges::all_of(bytes.subspan(size), std::logical_not()),
          "{} sets a field that packdot {} does not have", name, packdot_version());
  std::memcpy(&whole, given, size);
  return whole;
}

template <class Struct>
Struct read_optional(const Struct* given, std::string_view name) {
  return given != nullptr ? read(given, name) : Struct{};
}

/// Writes the fields that both the caller and this release have.
template <class Struct>
void write(Struct value, Struct* out, std::string_view name) {
  const size_t size = known_size(&deref(out, name), sizeof(Struct), name);
  value.size = out->size;
  std::memcpy(out, &value, size);
}

/// For a result of a size that the caller cannot know.
template <class T>
void write_all(std::span<const T> result, T* out, size_t capacity, size_t* count) {
  deref(count, "count") = result.size();
  if (result.size() > capacity) {
    throw Misuse(PACKDOT_TOO_SMALL, fmt::format("the result has {} items, but the capacity is {}",
                                                result.size(), capacity));
  }
  std::ranges::copy(result, span_of(out, result.size(), "the array for the result").begin());
}

template <class T>
T or_default(T value, std::type_identity_t<T> fallback) {
  return value == T{} ? fallback : value;
}

DType type_of(int32_t type);
Tensor tensor_of(const packdot_tensor& tensor);

/// Calls one of the two, as the launch asks.
template <class Measure, class Run>
void launch_with(const packdot_launch* given, Measure measure, Run run) {
  const packdot_launch launch = read_optional(given, "launch");
  if (launch.measure != nullptr) {
    *launch.measure = measure();
    return;
  }
  const auto bytes = static_cast<int64_t>(launch.workspace_bytes);
  run(Launch{launch.stream, {launch.workspace, DType::U8, 1, bytes}});
}

}  // namespace packdot::capi
