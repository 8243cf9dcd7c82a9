#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>

// These need <cstdio> before them.
#include <jerror.h>
#include <jpeglib.h>

#include "io/input_file.h"
#include "io/picture_checks.h"
#include "io/pictures/stored_picture.h"

namespace packdot {
namespace {

constexpr int kExifMarker = JPEG_APP0 + 1;
constexpr int kProfileMarker = JPEG_APP0 + 2;
/// Each scan of a progressive file goes over the whole picture, and may take only a few bytes.
constexpr int kMostScans = 100;
/// After these warnings, libjpeg would go on with pixels that it has made up.
constexpr std::array kLosses = {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE,
                                JWRN_MUST_RESYNC, JWRN_BOGUS_PROGRESSION};

/// libjpeg's long jumps land in `decode`, which has no locals with destructors.
class JpegReader {
 public:
  JpegReader() {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = [](j_common_ptr jpeg, int level) {
      if (level < 0 && std::ranges::count(kLosses, jpeg->err->msg_code) > 0) on_error(jpeg);
    };
    monitor_.progress_monitor = [](j_common_ptr jpeg) {
      JpegReader& self = *static_cast<JpegReader*>(jpeg->client_data);
      if (self.jpeg_.input_scan_number > kMostScans) self.stop("it has too many scans");
    };
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }

  void decode(std::span<const std::byte> file, StoredPicture& picture) {
    if (setjmp(landing_) != 0) fail("the JPEG file cannot be read: {}", failure_);
    jpeg_create_decompress(&jpeg_);
    jpeg_.progress = &monitor_;
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    for (const int marker : {kExifMarker, kProfileMarker})
      jpeg_save_markers(&jpeg_, marker, 0xFFFF);
    jpeg_read_header(&jpeg_, TRUE);
    picture.width = static_cast<int>(jpeg_.image_width);
    picture.height = static_cast<int>(jpeg_.image_height);
    check_pixel_count(picture.width, picture.height);
    take_markers(picture);
    picture.inks = jpeg_.out_color_space == JCS_CMYK;
    if (!picture.inks) jpeg_.out_color_space = JCS_EXT_RGBA;
    const size_t pitch = size_t{4} * picture.width;
    picture.pixels.resize(pitch * picture.height);
    jpeg_start_decompress(&jpeg_);
    while (jpeg_.output_scanline < jpeg_.output_height) {
      JSAMPROW row = &picture.pixels[jpeg_.output_scanline * pitch];
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
  }

 private:
  void take_markers(StoredPicture& picture) {
    for (jpeg_saved_marker_ptr each = jpeg_.marker_list; each != nullptr; each = each->next) {
      const std::span data(each->data, each->data_length);
      if (picture.exif.empty() && as_text(std::as_bytes(data)).starts_with(kExifHeader))
        picture.exif.assign(data.begin(), data.end());
    }
    JOCTET* profile = nullptr;
    unsigned size = 0;
    if (jpeg_read_icc_profile(&jpeg_, &profile, &size) == FALSE) return;
    const std::unique_ptr<JOCTET, void (*)(void*)> owner(profile, std::free);
    picture.profile.assign(profile, profile + size);
  }

  [[noreturn]] void stop(const char* message) {
    failure_ = message;
    std::longjmp(landing_, 1);
  }

  [[noreturn]] static void on_error(j_common_ptr jpeg) {
    std::array<char, JMSG_LENGTH_MAX> message{};
    jpeg->err->format_message(jpeg, message.data());
    static_cast<JpegReader*>(jpeg->client_data)->stop(message.data());
  }

  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr monitor_{};
  std::jmp_buf landing_{};
  std::string failure_;
};

}  // namespace

StoredPicture decode_jpeg(std::span<const std::byte> file) {
  StoredPicture picture;
  JpegReader().decode(file, picture);
  return picture;
}

}  // namespace packdot
