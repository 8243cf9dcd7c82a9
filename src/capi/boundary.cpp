#include "capi/boundary.h"

#include <array>
#include <new>

namespace packdot::capi {
namespace {

/// Of a fixed size, so that a lack of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

thread_local void (*warning_handler)(const char*, void*) = nullptr;
thread_local void* warning_user = nullptr;

packdot_status record(packdot_status status, std::string_view message) noexcept {
  size_t size = std::min(message.size(), last_error.size() - 1);
  while (size > 0 && size < message.size() && (message[size] & 0xC0) == 0x80)
    --size;  // whole UTF-8
  last_error[message.copy(last_error.data(), size)] = '\0';
  return status;
}

}  // namespace

packdot_status record_failure() noexcept {
  try {
    throw;
  } catch (const Misuse& error) {
    return record(error.status, error.what());
  } catch (const OutOfMemory& error) {
    return record(PACKDOT_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return record(PACKDOT_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return record(PACKDOT_ERROR, error.what());
  } catch (...) {
    return record(PACKDOT_ERROR, "a callback threw an exception");
  }
}

std::optional<WarningScope> warning_scope() {
  if (warning_handler == nullptr) return std::nullopt;
  return std::optional<WarningScope>(
      std::in_place, [handler = warning_handler, user = warning_user](std::string_view message) {
        handler(std::string(message).c_str(), user);
      });
}

size_t known_size(const void* given, size_t own, std::string_view name) {
  constexpr size_t kMostBytes = 4096;
  const size_t size = *static_cast<const size_t*>(given);
  require(size > 0 && size <= kMostBytes && size % sizeof(size_t) == 0,
          "the size of {} is {}: set it to the sizeof its struct", name, size);
  return std::min(size, own);
}

DType type_of(int32_t type) {
  static_assert(PACKDOT_F32 == static_cast<int>(DType::F32) &&
                PACKDOT_U8 == static_cast<int>(DType::U8));
  require(type >= PACKDOT_F32 && type <= PACKDOT_U8, "unknown element type {}", type);
  return static_cast<DType>(type);
}

Tensor tensor_of(const packdot_tensor& tensor) {
  return {tensor.data,
          type_of(tensor.type),
          tensor.rows,
          tensor.cols,
          or_default(tensor.stride, tensor.cols),
          tensor.offset};
}

}  // namespace packdot::capi

const char* packdot_last_error() { return packdot::capi::last_error.data(); }

void packdot_set_warning_handler(void (*handler)(const char*, void*), void* user) {
  packdot::capi::warning_handler = handler;
  packdot::capi::warning_user = user;
}

const char* packdot_version() { return PACKDOT_VERSION; }
