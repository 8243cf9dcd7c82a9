#include <png.h>

#include <algorithm>
#include <csetjmp>

#include "io/picture_checks.h"
#include "io/pictures/stored_picture.h"

namespace packdot {
namespace {

/// libpng's long jumps land in `decode`, which has no locals with destructors.
class PngReader {
 public:
  explicit PngReader(std::span<const std::byte> file)
      : rest_(file),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, [](auto, auto) {})),
        info_(png_create_info_struct(png_)) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  void decode(StoredPicture& picture) {
    if (info_ == nullptr) throw std::bad_alloc();
    if (setjmp(png_jmpbuf(png_)) != 0) fail("the PNG file is damaged: {}", failure_);
    png_set_read_fn(png_, this, on_bytes);
    // Texts are of no use here, and may expand to far more than the file's size.
    constexpr png_byte kTexts[] = "zTXt\0iTXt";
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, kTexts, 2);
    png_read_info(png_, info_);
    picture.width = static_cast<int>(png_get_image_width(png_, info_));
    picture.height = static_cast<int>(png_get_image_height(png_, info_));
    check_pixel_count(picture.width, picture.height);
    png_set_expand(png_);
    png_set_scale_16(png_);
    png_set_gray_to_rgb(png_);
    png_set_add_alpha(png_, 255, PNG_FILLER_AFTER);
    const size_t pitch = size_t{4} * picture.width;
    picture.pixels.resize(pitch * picture.height);
    for (int pass = png_set_interlace_handling(png_); pass > 0; --pass) {
      for (int row = 0; row < picture.height; ++row)
        png_read_row(png_, &picture.pixels[row * pitch], nullptr);
    }
    png_read_end(png_, info_);
    take_chunks(picture);
  }

 private:
  void take_chunks(StoredPicture& picture) const {
    png_charp name = nullptr;
    int compression = 0;
    png_bytep bytes = nullptr;
    png_uint_32 size = 0;
    if (png_get_iCCP(png_, info_, &name, &compression, &bytes, &size) != 0)
      picture.profile.assign(bytes, bytes + size);
    if (png_get_eXIf_1(png_, info_, &size, &bytes) != 0) {
      picture.exif.assign(kExifHeader.begin(), kExifHeader.end());
      picture.exif.insert(picture.exif.end(), bytes, bytes + size);
    }
  }

  static void on_error(png_structp png, png_const_charp message) {
    static_cast<PngReader*>(png_get_error_ptr(png))->failure_ = message;
    png_longjmp(png, 1);
  }

  static void on_bytes(png_structp png, png_bytep bytes, size_t count) {
    std::span<const std::byte>& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "it ends too soon");
    std::ranges::copy(rest.first(count), reinterpret_cast<std::byte*>(bytes));
    rest = rest.subspan(count);
    // libpng allocates whatever a chunk's header states, before it reads on.
    if ((png_get_io_state(png) & PNG_IO_CHUNK_HDR) != 0 && png_get_uint_32(bytes) > rest.size())
      png_error(png, "a chunk is longer than the rest of it");
  }

  std::span<const std::byte> rest_;
  std::string failure_;
  png_structp png_;
  png_infop info_;
};

}  // namespace

StoredPicture decode_png(std::span<const std::byte> file) {
  StoredPicture picture;
  PngReader(file).decode(picture);
  return picture;
}

}  // namespace packdot
