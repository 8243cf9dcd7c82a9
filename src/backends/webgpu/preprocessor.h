// WGSL has no templates, includes or unrolling, so the files in shaders/ may also use these:
//
//   #include "name.wgsl"     once, however often it is named
//   #if CONDITION            with #elif, #else and #endif: NAME, !NAME, NAME == word, NAME != word
//   unroll i < COUNT { … }   COUNT is a number or a defined one
//   $                        in an instance, its name
//
// Unrolling is not left to drivers, because wgpu adds a counter to every loop that often stops
// them, and an array that is indexed in a loop then leaves the registers.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>

namespace packdot::webgpu {

/// Numbers also become WGSL constants of type u32.
using Definition = std::variant<bool, int64_t, std::string_view>;
using Definitions = std::map<std::string, Definition, std::less<>>;

struct ShaderFile {
  std::string_view name;
  std::string_view text;
};

/// The contents of shaders/, which the build embeds.
std::span<const ShaderFile> shader_files();

/// The WGSL of a file. An instance's constants are named as in $_BITS.
std::string preprocess(std::string_view file, const Definitions& definitions,
                       std::string_view instance = {},
                       std::span<const ShaderFile> files = shader_files());

/// Differs for definitions that differ.
std::string key_of(const Definitions& definitions);

}  // namespace packdot::webgpu
