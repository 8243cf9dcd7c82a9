#include "packdot/edit.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/math.h"
#include "io/picture_checks.h"
#include "models/flux/checks.h"
#include "packdot/vae.h"

namespace packdot {
namespace {

constexpr int64_t kMostReferencePixels = 1 << 20;
constexpr int kShortestSide = 64;
constexpr int kMostAspect = 8;

int64_t area_of(PictureSize size) { return int64_t{size.width} * size.height; }

PictureSize within_reference_area(PictureSize size) {
  const int64_t pixels = area_of(size);
  if (pixels <= kMostReferencePixels) return size;
  const double scale = std::sqrt(kMostReferencePixels / static_cast<double>(pixels));
  return {static_cast<int>(size.width * scale), static_cast<int>(size.height * scale)};
}

PictureSize in_whole_tokens(PictureSize size) {
  return {size.width - size.width % kTokenPixels, size.height - size.height % kTokenPixels};
}

/// The middle of a picture, in the proportions of `wanted`.
PictureSize largest_like(PictureSize wanted, PictureSize size) {
  const auto side = [](int64_t own, int64_t other, int64_t over, int64_t under) {
    return static_cast<int>(std::min(own, ceil_div(other * over, under)));
  };
  return {side(size.width, size.height, wanted.width, wanted.height),
          side(size.height, size.width, wanted.height, wanted.width)};
}

PictureSize chosen_size(const EditOptions& options, PictureSize usual) {
  return {options.width.value_or(usual.width), options.height.value_or(usual.height)};
}

}  // namespace

Edit::Edit(const EditOptions& options) : options_(options), size_(chosen_size(options, {})) {
  check_picture_size(size_);
  if (options.strength) flux::check_strength(*options.strength);
}

void Edit::add(const Picture& picture) {
  check_picture("Edit::add", picture);
  check(std::ssize(pictures_) < kMostEditPictures, "an edit takes at most {} pictures",
        kMostEditPictures);
  const auto [shorter, longer] = std::minmax(picture.width, picture.height);
  check(shorter >= kShortestSide && longer <= int64_t{kMostAspect} * shorter,
        "the picture is {}x{}, but its sides must be at least {} pixels, and at most {} times each "
        "other",
        picture.width, picture.height, kShortestSide, kMostAspect);
  const PictureSize scaled = within_reference_area(picture);
  const PictureSize reference = in_whole_tokens(scaled);
  if (pictures_.empty()) {
    check_picture_size(chosen_size(options_, reference));
    size_ = chosen_size(options_, reference);
  }
  const bool starts = pictures_.empty() && options_.strength;
  int64_t pixels = area_of(size_) + (starts ? 0 : area_of(reference));
  for (size_t i = options_.strength ? 1 : 0; i < pictures_.size(); ++i)
    pixels += area_of(pictures_[i]);
  flux::check_joint_tokens(pixels / (int64_t{kTokenPixels} * kTokenPixels));
  pictures_.push_back(starts && size_ != reference
                          ? resize(crop_middle(picture, largest_like(size_, picture)), size_)
                          : crop_middle(resize(picture, scaled), reference));
}

}  // namespace packdot
