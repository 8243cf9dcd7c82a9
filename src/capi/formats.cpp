#include "capi/handles.h"
#include "formats/catalog.h"
#include "packdot/adapter.h"
#include "packdot/calibrate.h"
#include "packdot/quantize.h"

using namespace packdot;
using namespace packdot::capi;

namespace {

constexpr int kPackedZeroBits = 4;

DType float_of(int bits, std::string_view name) {
  require(bits == 16 || bits == 32, "{} cannot be {}", name, bits);
  return bits == 16 ? DType::F16 : DType::F32;
}

int32_t bits_of(DType type) {
  return type == DType::U8 ? kPackedZeroBits : static_cast<int32_t>(8 * size_of(type));
}

std::span<const std::byte> bytes_of(const void* first, size_t count, std::string_view name) {
  return span_of(static_cast<const std::byte*>(first), count, name);
}

QuantizeOptions quantize_options(const auto& given, int threads, bool force) {
  QuantizeOptions options = {.threads = threads,
                             .pure = given.pure,
                             .force = force,
                             .imatrix = or_default(given.imatrix, "")};
  for (const char* rule :
       span_of(given.tensor_types, given.tensor_type_count, "options.tensor_types"))
    options.tensor_types.emplace_back(text_of(rule, "each of options.tensor_types"));
  return options;
}

}  // namespace

const char* packdot_format_name(size_t index) {
  for (const FormatInfo& info : all_formats()) {
    if (!info.read_only && index-- == 0) return info.name.data();
  }
  return nullptr;
}

packdot_status packdot_quantize(const float* values, int64_t rows, int64_t cols, const char* format,
                                const packdot_quantize_options* options, packdot_packed** packed) {
  return created(packed, [&] {
    const auto given = read_optional(options, "options");
    const size_t count = packed_bytes(Format::F32, rows, cols) / sizeof(float);
    return quantize(span_of(values, count, "values"), rows, cols,
                    parse_format(text_of(format, "format")),
                    {or_default(given.group, QuantizeOptions().group), given.threads});
  });
}

packdot_status packdot_dequantize(const packdot_packed* packed, float* values, size_t count) {
  return guarded(
      [&] { dequantize(deref(packed, "packed").value, span_of(values, count, "values")); });
}

packdot_status packdot_packed_view(const packdot_arrays* arrays, packdot_packed** packed) {
  return created(packed, [&] {
    const packdot_arrays given = read(arrays, "arrays");
    const int zero_bits = or_default(given.zero_bits, kPackedZeroBits);
    PackedMatrix matrix = {
        .format = parse_format(text_of(given.format, "arrays.format")),
        .rows = given.rows,
        .cols = given.cols,
        .data = bytes_of(given.data, given.data_bytes, "arrays.data"),
        .scales = bytes_of(given.scales, given.scale_bytes, "arrays.scales"),
        .zeros = bytes_of(given.zeros, given.zero_bytes, "arrays.zeros"),
        .group = given.group,
        .scale_type = given.bf16_scales
                          ? DType::BF16
                          : float_of(or_default(given.scale_bits, 16), "arrays.scale_bits"),
        .zero_type =
            zero_bits == kPackedZeroBits ? DType::U8 : float_of(zero_bits, "arrays.zero_bits"),
        .multiplier = or_default(given.multiplier, 1.0F)};
    validate(matrix);
    return matrix;
  });
}

packdot_status packdot_packed_arrays(const packdot_packed* packed, packdot_arrays* arrays) {
  return guarded([&] {
    const PackedMatrix& m = deref(packed, "packed").value;
    write<packdot_arrays>(
        {0, format_info(m.format).name.data(), m.rows, m.cols, m.data.data(), m.data.size(),
         m.scales.data(), m.scales.size(), m.zeros.data(), m.zeros.size(), m.group,
         bits_of(m.scale_type), bits_of(m.zero_type), m.multiplier, m.scale_type == DType::BF16},
        arrays, "arrays");
  });
}

packdot_status packdot_packed_rows(const packdot_packed* packed, int64_t first, int64_t count,
                                   packdot_packed** slice) {
  return created(slice, [&] { return slice_rows(deref(packed, "packed").value, first, count); });
}

packdot_status packdot_packed_cols(const packdot_packed* packed, int64_t first, int64_t count,
                                   packdot_packed** slice) {
  return created(slice, [&] { return slice_cols(deref(packed, "packed").value, first, count); });
}

void packdot_packed_free(packdot_packed* packed) { delete packed; }

std::vector<Adapter> capi::adapters_of(const packdot_lora* loras, size_t count,
                                       const Checkpoint& base) {
  std::vector<Adapter> adapters;
  for (const packdot_lora& lora : span_of(loras, count, "the adapters")) {
    adapters.push_back(read_adapter(
        {text_of(lora.path, "an adapter's path"), or_default(lora.scale, 1.0F)}, base));
    if (lora.name != nullptr) adapters.back().name = lora.name;
  }
  return adapters;
}

packdot_status packdot_checkpoint_open(const char* path, const char* type,
                                       packdot_checkpoint** checkpoint) {
  const packdot_checkpoint_options options = {sizeof options, type};
  return packdot_checkpoint_open_with(path, &options, checkpoint);
}

packdot_status packdot_checkpoint_open_with(const char* path,
                                            const packdot_checkpoint_options* options,
                                            packdot_checkpoint** checkpoint) {
  return created(checkpoint, [&] {
    const packdot_checkpoint_options given = read_optional(options, "options");
    Checkpoint source = Checkpoint::open(text_of(path, "path"), or_default(given.tokenizer, ""));
    std::ranges::move(adapters_of(given.loras, given.lora_count, source),
                      std::back_inserter(source.adapters));
    if (given.merge_loras) source = merge_adapters(source);
    return given.type == nullptr
               ? source
               : quantize_base(source, given.type, quantize_options(given, 0, given.force));
  });
}

const char* packdot_checkpoint_name(const packdot_checkpoint* checkpoint, size_t index) {
  const bool exists = checkpoint != nullptr && index < checkpoint->value.tensors.size();
  return exists ? checkpoint->value.tensors[index].name.c_str() : nullptr;
}

packdot_status packdot_checkpoint_read(const packdot_checkpoint* checkpoint, const char* name,
                                       packdot_packed** packed) {
  return created(packed, [&] {
    const Checkpoint merged = merge_adapters(deref(checkpoint, "checkpoint").value);
    const CheckpointTensor* tensor = merged.find(text_of(name, "name"));
    if (tensor == nullptr) fail("the model has no tensor {}", name);
    return tensor->read();
  });
}

packdot_status packdot_checkpoint_save(const packdot_checkpoint* checkpoint, const char* path) {
  return guarded([&] { deref(checkpoint, "checkpoint").value.save(text_of(path, "path")); });
}

packdot_status packdot_write_calibrated(const packdot_checkpoint* checkpoint, const char* path,
                                        const packdot_calibrate_options* options) {
  return guarded([&] {
    const packdot_calibrate_options given = read(options, "options");
    write_calibrated(
        deref(checkpoint, "checkpoint").value, text_of(path, "path"),
        {.type = or_default(given.type, ""),
         .size = given.bytes,
         .quantize = quantize_options(given, given.threads, false),
         .text = given.text == nullptr ? std::nullopt : std::optional<std::string>(given.text),
         .tokens = or_default(given.tokens, CalibrateOptions().tokens),
         .device = or_default(given.device, "auto")});
  });
}

void packdot_checkpoint_free(packdot_checkpoint* checkpoint) { delete checkpoint; }
