#pragma once

#include <optional>
#include <vector>

#include "packdot/export.h"
#include "packdot/picture.h"

namespace packdot {

inline constexpr int kMostEditPictures = 16;

struct EditOptions {
  /// Of the result. Each defaults to that of the first picture as a reference, or else to 1024.
  std::optional<int> width;
  std::optional<int> height;
  /// With it, the first picture is no reference, but the start, as for DenoiseOptions::strength.
  std::optional<float> strength;
};

/// The pictures that a new one is made from, at the sizes at which the model takes them.
class PACKDOT_API Edit {
 public:
  explicit Edit(const EditOptions& options = {});

  /// As in diffusers, a reference is scaled down to the pixels of 1024×1024, and its middle is cut
  /// to multiples of 16. One with a side below 64, or over 8 times the other, is refused. The start
  /// is scaled to cover the result, and its middle cut to that.
  void add(const Picture& picture);

  PictureSize size() const { return size_; }
  const EditOptions& options() const { return options_; }
  const std::vector<Picture>& pictures() const { return pictures_; }

 private:
  EditOptions options_;
  PictureSize size_;
  std::vector<Picture> pictures_;
};

}  // namespace packdot
