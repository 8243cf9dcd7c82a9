#include "io/lora_file.h"

#include <algorithm>
#include <cmath>

#include "io/quantized/module.h"
#include "packdot/host.h"

namespace packdot {
namespace {

struct LoraEnding {
  std::string_view text;
  std::optional<StoredTensor> LoraModule::*field;
};

constexpr LoraEnding kLoraEndings[] = {{".lora_A.weight", &LoraModule::down},
                                       {".lora_B.weight", &LoraModule::up},
                                       {".lora_A.default.weight", &LoraModule::down},
                                       {".lora_B.default.weight", &LoraModule::up},
                                       {".lora_down.weight", &LoraModule::down},
                                       {".lora_up.weight", &LoraModule::up},
                                       {".lora.down.weight", &LoraModule::down},
                                       {".lora.up.weight", &LoraModule::up},
                                       {".weight.lora_a", &LoraModule::down},
                                       {".weight.lora_b", &LoraModule::up},
                                       {".alpha", &LoraModule::alpha}};

/// PEFT's patterns are regular expressions for the end of a name, which seldom have more than this.
bool matches_pattern(const std::string& name, std::string pattern) {
  const bool whole = pattern.starts_with('^');
  if (whole) pattern.erase(0, 1);
  for (size_t at = 0; (at = pattern.find("\\.")) != std::string::npos;) pattern.erase(at, 1);
  check(pattern.find_first_of("*+?[({|\\^$") == std::string::npos,
        "a regular expression in alpha_pattern is not supported");
  return name == pattern || (!whole && name.ends_with("." + pattern));
}

double alpha_of(const std::string& name, const Fields& settings, double fallback) {
  const Fields exceptions = settings.object_or_empty("alpha_pattern");
  for (const std::string& pattern : exceptions.unread()) {
    if (matches_pattern(name, pattern)) return exceptions.number(pattern.c_str());
  }
  return settings.number("lora_alpha", fallback);
}

}  // namespace

std::pair<StoredTensor, StoredTensor> LoraModule::fitting(int64_t rows, int64_t cols) const {
  if (!down || !up) fail("one of its two matrices is missing");
  check(down->shape.size() == 2 && down->shape[0] > 0 && down->shape[1] == cols &&
            up->shape == quantized::Shape{rows, down->shape[0]},
        "its matrices do not fit the model's [{}, {}], so it was made for another model", rows,
        cols);
  return {*down, *up};
}

float LoraModule::scale(const std::string& name, const Fields& settings, float factor) const {
  const double rank = down ? static_cast<double>(down->shape.front()) : 0;
  check(!alpha || element_count(alpha->shape) == 1, "its alpha must be one number");
  const double ratio = alpha ? quantized::floats_in(*alpha)[0] / rank
                             : alpha_of(name, settings, rank) /
                                   (settings.flag("use_rslora", false) ? std::sqrt(rank) : rank);
  const auto result = static_cast<float>(factor * ratio);
  check(std::isfinite(result), "its scale is not finite");
  return result;
}

std::map<std::string, LoraModule> lora_modules(const std::vector<StoredTensor>& tensors,
                                               std::span<const std::string_view> prefixes) {
  std::map<std::string, LoraModule> modules;
  for (const StoredTensor& tensor : tensors) {
    std::string_view name = tensor.name;
    const LoraEnding* ending = std::ranges::find_if(
        kLoraEndings, [&](const LoraEnding& each) { return name.ends_with(each.text); });
    check(ending != std::end(kLoraEndings),
          "tensor {} is no part of a plain LoRA; DoRA, LoKr and LoHa are not supported", name);
    // llama.cpp's converter may also quantise the two.
    check(is_float_type(tensor.type) || ending->text.starts_with(".weight."),
          "tensor {} must be F32, F16 or BF16", name);
    name.remove_suffix(ending->text.size());
    for (const std::string_view prefix : prefixes) {
      if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    }
    std::optional<StoredTensor>& field = modules[std::string(name)].*ending->field;
    check(!field, "tensor {} is there under two names", tensor.name);
    field = tensor;
  }
  check(!modules.empty(), "it has no tensors");
  return modules;
}

void check_update(const std::string& tensor, std::span<const int64_t> shape,
                  const LowRankUpdate& update) {
  const quantized::Shape &a = update.a.shape, &b = update.b.shape;
  check(shape.size() == 2 && a.size() == 2 && b.size() == 2 && a[0] > 0 && a[0] == b[1] &&
            a[1] == shape[1] && update.first_row >= 0 && b[0] <= shape[0] - update.first_row,
        "an adapter does not fit tensor {}, so it was read for another model", tensor);
}

void add_low_rank(std::span<float> weights, std::span<const float> a, std::span<const float> b,
                  int64_t rank, float scale, int threads) {
  const int64_t cols = std::ssize(a) / rank;
  parallel_for(std::ssize(b) / rank, 16, threads, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      float* const to = &weights[row * cols];
      for (int64_t r = 0; r < rank; ++r) {
        const float factor = scale * b[row * rank + r];
        const float* const from = &a[r * cols];
        for (int64_t col = 0; col < cols; ++col) to[col] += factor * from[col];
      }
    }
  });
}

}  // namespace packdot
