// What the fuzzers share. A refusal is a good outcome; any other exception, a sanitizer's report, a
// hang or a broken promise is a finding.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

#include "packdot/checkpoint.h"

namespace packdot::fuzz {

inline std::string_view text_of(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

/// Runs `work` up to its first refusal.
void attempt(const std::function<void()>& work);
void require(bool promise, std::string_view what);

/// A folder of this process's own.
const std::filesystem::path& folder();
/// Makes a file in it.
std::filesystem::path put(std::string_view name, std::string_view bytes);

/// Decodes every tensor.
void read_all(const Checkpoint& checkpoint);
/// Encodes and decodes `text` with the tokenizer, and renders a chat with its template.
void use_tokenizer(const Metadata& metadata, std::string_view text);

/// A mutator for libFuzzer. Most changes of bytes only break JSON's syntax, so this usually changes
/// one value instead.
size_t mutate_json(uint8_t* data, size_t size, size_t most, unsigned seed);

}  // namespace packdot::fuzz
