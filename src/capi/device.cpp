#include <vector>

#include "capi/handles.h"

using namespace packdot;
using namespace packdot::capi;

struct packdot_buffer {
  Buffer value;
};

packdot_status packdot_device_open(const char* name, const packdot_device_options* options,
                                   packdot_device** device) {
  return created(device, [&] {
    const packdot_device_options given = read_optional(options, "options");
    return Device::open(or_default(name, "auto"), {given.threads, given.gpu_memory});
  });
}

const char* packdot_device_name(const packdot_device* device) {
  return device != nullptr ? device->name.c_str() : nullptr;
}

packdot_status packdot_synchronize(packdot_device* device) {
  return guarded([&] { deref(device, "device").value.synchronize(); });
}

void packdot_device_free(packdot_device* device) { delete device; }

packdot_status packdot_buffer_new(packdot_device* device, int32_t type, int64_t rows, int64_t cols,
                                  packdot_buffer** buffer) {
  return created(buffer,
                 [&] { return deref(device, "device").value.allocate(type_of(type), rows, cols); });
}

packdot_tensor packdot_buffer_tensor(const packdot_buffer* buffer) {
  const Tensor t = buffer != nullptr ? buffer->value.tensor() : Tensor();
  return {t.memory, static_cast<int32_t>(t.type), t.rows, t.cols, t.stride, t.offset};
}

void packdot_buffer_free(packdot_buffer* buffer) { delete buffer; }

packdot_status packdot_upload(packdot_device* device, packdot_tensor to, const void* from,
                              size_t bytes) {
  return guarded([&] {
    const auto host = span_of(static_cast<const std::byte*>(from), bytes, "from");
    deref(device, "device").value.upload(tensor_of(to), host);
  });
}

packdot_status packdot_download(packdot_device* device, packdot_tensor from, void* to,
                                size_t bytes) {
  return guarded([&] {
    const auto host = span_of(static_cast<std::byte*>(to), bytes, "to");
    deref(device, "device").value.download(tensor_of(from), host);
  });
}

packdot_status packdot_matrix_load(packdot_device* device, packdot_packed* const* parts,
                                   size_t count, packdot_matrix** matrix) {
  return packdot_matrix_load_with(device, parts, count, nullptr, matrix);
}

packdot_status packdot_matrix_load_with(packdot_device* device, packdot_packed* const* parts,
                                        size_t count, const packdot_load_options* options,
                                        packdot_matrix** matrix) {
  return created(matrix, [&] {
    std::vector<PackedMatrix> all;
    for (const packdot_packed* part : span_of(parts, count, "parts")) {
      all.push_back(deref(part, "a part").value);
    }
    return deref(device, "device")
        .value.load(all, {.experts = read_optional(options, "options").experts});
  });
}

void packdot_matrix_free(packdot_matrix* matrix) { delete matrix; }
