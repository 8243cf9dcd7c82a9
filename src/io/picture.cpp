// Changes to a picture in memory.
#include "packdot/picture.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numbers>

#include "io/picture_checks.h"

namespace packdot {
namespace {

/// Pillow's fixed point. Pictures that go through diffusers are resized by it.
constexpr int kWeightBits = 22;
constexpr double kLobes = 3;

double lanczos(double x) {
  const auto sinc = [](double t) {
    return t == 0 ? 1 : std::sin(std::numbers::pi * t) / (std::numbers::pi * t);
  };
  return std::abs(x) < kLobes ? sinc(x) * sinc(x / kLobes) : 0;
}

/// What one sample of the result is made of.
struct FilterTaps {
  int64_t first;
  std::vector<int32_t> weights;
};

std::vector<FilterTaps> lanczos_taps(int from, int to) {
  const double step = static_cast<double>(from) / to;
  const double stretch = std::max(step, 1.0);  // shrinking must also filter out fine detail
  std::vector<FilterTaps> all;
  for (int i = 0; i < to; ++i) {
    const double centre = (i + 0.5) * step;
    const int64_t first = std::max<int64_t>(std::llround(centre - kLobes * stretch), 0);
    const int64_t end = std::min<int64_t>(std::llround(centre + kLobes * stretch), from);
    std::vector<double> weights;
    double sum = 0;
    for (int64_t j = first; j < end; ++j)
      sum += weights.emplace_back(lanczos((static_cast<double>(j) + 0.5 - centre) / stretch));
    FilterTaps& taps = all.emplace_back(FilterTaps{first});
    for (const double weight : weights)
      taps.weights.push_back(static_cast<int32_t>(std::lround(weight / sum * (1 << kWeightBits))));
  }
  return all;
}

/// Along the middle axis of [lines, from, run].
std::vector<uint8_t> resample(const std::vector<uint8_t>& levels, int from, int to, int64_t run) {
  if (from == to) return levels;
  const std::vector<FilterTaps> all = lanczos_taps(from, to);
  const int64_t lines = std::ssize(levels) / (from * run);
  std::vector<uint8_t> result(lines * to * run);
  std::vector<int32_t> sums(run);
  auto out = result.begin();
  for (int64_t line = 0; line < lines; ++line) {
    for (const FilterTaps& taps : all) {
      std::ranges::fill(sums, 1 << (kWeightBits - 1));
      const uint8_t* in = &levels[(line * from + taps.first) * run];
      for (const int32_t weight : taps.weights) {
        for (int32_t& sum : sums) sum += weight * *in++;
      }
      for (const int32_t sum : sums)
        *out++ = static_cast<uint8_t>(std::clamp(sum >> kWeightBits, 0, 255));
    }
  }
  return result;
}

}  // namespace

std::optional<PictureSize> parse_picture_size(std::string_view text) {
  const auto read = [](std::string_view digits, int& number) {
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
    return error == std::errc() && end == digits.data() + digits.size();
  };
  const size_t cross = text.find_first_of("xX");
  PictureSize size;
  const bool valid = cross != text.npos && read(text.substr(0, cross), size.width) &&
                     read(text.substr(cross + 1), size.height);
  return valid ? std::optional(size) : std::nullopt;
}

Picture on_white(std::span<const uint8_t> rgba, PictureSize size) {
  check_pixel_count(size.width, size.height);
  const size_t pixels = static_cast<size_t>(size.width) * size.height;
  check(rgba.size() == 4 * pixels, "on_white: {} bytes are not a picture of {}x{}", rgba.size(),
        size.width, size.height);
  Picture picture = {size, std::vector<uint8_t>(3 * pixels)};
  for (size_t i = 0; i < pixels; ++i) {
    const int alpha = rgba[4 * i + 3];
    for (size_t c = 0; c < 3; ++c) {
      picture.rgb[3 * i + c] =
          static_cast<uint8_t>((rgba[4 * i + c] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
  }
  return picture;
}

Picture resize(const Picture& picture, PictureSize size) {
  check_picture("resize", picture);
  check_pixel_count(size.width, size.height);
  return {size, resample(resample(picture.rgb, picture.width, size.width, 3), picture.height,
                         size.height, int64_t{3} * size.width)};
}

Picture crop_middle(const Picture& picture, PictureSize size) {
  check_picture("crop_middle", picture);
  check(size.width > 0 && size.height > 0 && size.width <= picture.width &&
            size.height <= picture.height,
        "crop_middle: {}x{} is no part of {}x{}", size.width, size.height, picture.width,
        picture.height);
  const int64_t left = (picture.width - size.width) / 2;
  const int64_t top = (picture.height - size.height) / 2;
  Picture result = {size};
  for (int64_t row = top; row < top + size.height; ++row) {
    const uint8_t* const first = &picture.rgb[3 * (row * picture.width + left)];
    result.rgb.insert(result.rgb.end(), first, first + int64_t{3} * size.width);
  }
  return result;
}

}  // namespace packdot
