#pragma once

#include <string>
#include <vector>

namespace packdot {

/// Every decoder, at both vector widths, and groups that fit no vector.
inline const std::vector<std::string> kValueFormats = {"f16",
                                                       "f32",
                                                       "int8",
                                                       "affine2",
                                                       "affine3",
                                                       "affine4",
                                                       "affine8",
                                                       "affine2:g64:symmetric",
                                                       "affine3:g64:token-major",
                                                       "affine4:g128",
                                                       "affine8:g64:symmetric",
                                                       "affine3:g20",
                                                       "affine4:g16:token-major",
                                                       "affine4:g64:per-channel",
                                                       "affine3:per-channel",
                                                       "affine2:g7:per-channel:symmetric",
                                                       "lut2",
                                                       "lut3:s3",
                                                       "lut4",
                                                       "lut2:g64:s5:token-major",
                                                       "lut3:g64",
                                                       "lut4:g64:s2",
                                                       "turbo3",
                                                       "turbo3:g64",
                                                       "turbo3:g8"};
inline const std::vector<std::string> kKeyOnlyFormats = {"sketch", "sketch:g20:r3:s3", "project",
                                                         "project:dct:r5", "project:svd:g64:r16"};

}  // namespace packdot
