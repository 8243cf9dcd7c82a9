// The vocabulary in which a format says where its bits go. Each function ties stored bytes to
// unpacked values and copies either way, so one description both reads and writes a format.
// Packing expects the stored bytes to start as zeros.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace packdot::wiring {

static_assert(std::endian::native == std::endian::little, "the formats are little-endian");

template <bool kPacks>
using Way = std::bool_constant<kPacks>;
inline constexpr Way<false> kUnpack;
inline constexpr Way<true> kPack;

/// A field stored as it is.
template <bool kPacks, class Stored, class Value>
void whole(Way<kPacks> /*way*/, Stored& stored, Value& value) {
  if constexpr (kPacks) {
    stored = static_cast<Stored>(value);
  } else {
    value = stored;
  }
}

/// `kWidth` bits from bit `from` of each of `count` bytes are the bits from `kTo` up of as many
/// values. Wire a value's lowest bits first: unpacking them clears the rest.
template <int kWidth, int kTo = 0, bool kPacks, class Value>
void bits(Way<kPacks> /*way*/, uint8_t* stored, int from, Value* values, int count) {
  constexpr unsigned kMask = (1U << kWidth) - 1;
  for (int i = 0; i < count; ++i) {
    if constexpr (kPacks) {
      stored[i] |= ((values[i] >> kTo) & kMask) << from;
    } else {
      values[i] = (kTo == 0 ? 0 : values[i]) | (((stored[i] >> from) & kMask) << kTo);
    }
  }
}

/// As `bits`, for one value whose field starts at any bit of an array and may end in the next byte.
template <int kWidth, int kTo = 0, bool kPacks, class Value>
void bit_field(Way<kPacks> /*way*/, uint8_t* stored, int from, Value& value) {
  constexpr unsigned kMask = (1U << kWidth) - 1;
  uint8_t* const first = stored + from / 8;
  const bool straddles = from % 8 + kWidth > 8;
  if constexpr (kPacks) {
    const unsigned field = (value >> kTo & kMask) << from % 8;
    first[0] |= field;
    if (straddles) first[1] |= field >> 8;
  } else {
    const unsigned both = first[0] | (straddles ? first[1] << 8 : 0);
    value = (kTo == 0 ? 0 : value) | (both >> from % 8 & kMask) << kTo;
  }
}

/// Each byte's fields, moved to a byte each. g++ would export a variable template.
template <int kWidth>
[[gnu::visibility("hidden")]] inline constexpr auto kSpread = [] {
  std::array<uint64_t, 256> table{};
  for (uint64_t byte = 0; byte < table.size(); ++byte) {
    for (int i = 0; i < 8 / kWidth; ++i) {
      table[byte] |= ((byte >> (kWidth * i)) & ((1U << kWidth) - 1)) << (8 * i);
    }
  }
  return table;
}();

/// One byte holds neighbouring codes, the first in its lowest bits. Compilers vectorise this
/// poorly, so it works on a word of codes at a time.
template <int kWidth, int kTo = 0, bool kPacks>
void neighbours(Way<kPacks> /*way*/, uint8_t& stored, uint8_t* codes) {
  constexpr int kCount = 8 / kWidth;
  uint64_t word = 0;
  if constexpr (kPacks || kTo != 0) std::memcpy(&word, codes, kCount);
  if constexpr (kPacks) {
    // The product lines the fields up in the byte of the last one.
    uint64_t gather = 0;
    for (int i = 0; i < kCount; ++i) gather |= uint64_t{1} << (8 * (kCount - 1 - i) + kWidth * i);
    stored = (((word >> kTo) & kSpread<kWidth>[255]) * gather) >> (8 * (kCount - 1));
  } else {
    word |= kSpread<kWidth>[stored] << kTo;
    std::memcpy(codes, &word, kCount);
  }
}

/// Seven bits hold eight signs, since the last makes the count of ones even.
template <bool kPacks>
void even_signs(Way<kPacks> way, uint8_t* stored, int from, uint8_t* codes) {
  uint8_t signs = 0;
  if constexpr (kPacks) neighbours<1>(way, signs, codes);
  bit_field<7>(way, stored, from, signs);
  signs |= std::popcount(signs) << 7;
  if constexpr (!kPacks) neighbours<1>(way, signs, codes);
}

/// Each run of `kRun` bytes holds `kRun` values in its lowest `kWidth` bits, the next `kRun` values
/// in the bits above those, and so on.
template <int kWidth, int kRun, int kTo = 0, size_t kBytes, class Value>
void plane(auto way, std::array<uint8_t, kBytes>& stored, Value* values) {
  constexpr int kFields = 8 / kWidth;
  for (size_t at = 0; at < kBytes; at += kRun, values += ptrdiff_t{kRun} * kFields) {
    if constexpr (kRun == 1 && sizeof(Value) == 1) {
      neighbours<kWidth, kTo>(way, stored[at], values);
    } else {
#pragma GCC unroll 8
      for (ptrdiff_t field = 0; field < kFields; ++field) {
        bits<kWidth, kTo>(way, &stored[at], field * kWidth, values + field * kRun, kRun);
      }
    }
  }
}

/// Each of `kRun` bytes is a base-3 fraction, whose digit n is a code of the n-th run.
template <int kRun, int kDigits, bool kPacks>
void trits(Way<kPacks> /*way*/, uint8_t* stored, uint8_t* codes) {
  std::array<uint16_t, kRun> state{};
  if constexpr (kPacks) {
    for (int n = 0; n < 5; ++n) {
      for (int i = 0; i < kRun; ++i) {
        state[i] = 3 * state[i] + (n < kDigits ? codes[n * kRun + i] : 0);
      }
    }
    for (int i = 0; i < kRun; ++i) stored[i] = static_cast<uint16_t>(256 * state[i] + 242) / 243;
  } else {
    for (int i = 0; i < kRun; ++i) state[i] = stored[i];
    for (int n = 0; n < kDigits; ++n) {
      for (int i = 0; i < kRun; ++i) {
        state[i] = 3 * (state[i] & 0xFF);
        codes[n * kRun + i] = state[i] >> 8;
      }
    }
  }
}

/// The values that `wire` ties are stored `bias` too high, modulo 256.
template <bool kPacks>
void biased(Way<kPacks> /*way*/, auto& values, int bias, auto wire) {
  if constexpr (!kPacks) wire();
  for (auto& value : values) value = static_cast<uint8_t>(kPacks ? value + bias : value - bias);
  if constexpr (kPacks) wire();
}

/// Two's-complement bytes, whose codes are 128 higher.
template <size_t kCount>
void signed_bytes(auto way, std::array<uint8_t, kCount>& stored,
                  std::array<uint8_t, kCount>& codes) {
  biased(way, codes, -128, [&] { whole(way, stored, codes); });
}

/// The 2-bit codes that `wire` ties have no level +2: code 3 stands for zero.
template <bool kPacks>
void three_levels(Way<kPacks> /*way*/, auto& codes, auto wire) {
  if constexpr (!kPacks) wire();
  for (uint8_t& code : codes) code = code == 3 ? 1 : code;
  if constexpr (kPacks) wire();
}

}  // namespace packdot::wiring
