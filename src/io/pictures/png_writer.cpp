#include <png.h>

#include <algorithm>
#include <csetjmp>
#include <exception>

#include "io/output_file.h"
#include "io/picture_checks.h"
#include "text/unicode.h"

namespace packdot {
namespace {

std::string as_utf8(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    append_utf8(result, next.valid && next.code != 0 ? next.code : U'\uFFFD');
    text.remove_prefix(next.size);
  }
  return result;
}

/// Keeps exceptions out of libpng, and its long jumps out of code that has destructors.
class PngWriter {
 public:
  explicit PngWriter(std::vector<std::byte>& file)
      : file_(file),
        png_(png_create_write_struct(PNG_LIBPNG_VER_STRING, this, on_error, [](auto, auto) {})),
        info_(png_create_info_struct(png_)) {}
  PngWriter(const PngWriter&) = delete;
  PngWriter& operator=(const PngWriter&) = delete;
  ~PngWriter() { png_destroy_write_struct(&png_, &info_); }

  void encode(const Picture& picture, std::span<const png_text> texts) {
    if (info_ == nullptr) throw std::bad_alloc();
    if (setjmp(png_jmpbuf(png_)) != 0) std::rethrow_exception(failure_);
    png_set_write_fn(png_, this, on_bytes, [](auto) {});
    png_set_IHDR(png_, info_, picture.width, picture.height, 8, PNG_COLOR_TYPE_RGB,
                 PNG_INTERLACE_NONE, PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
    // Higher levels take several times as long for a few percent.
    png_set_compression_level(png_, 2);
    png_set_text(png_, info_, texts.data(), static_cast<int>(texts.size()));
    png_write_info(png_, info_);
    for (int64_t row = 0; row < picture.height; ++row) {
      png_write_row(png_, &picture.rgb[row * picture.width * 3]);
    }
    png_write_end(png_, nullptr);
  }

 private:
  static void on_error(png_structp png, png_const_charp message) {
    static_cast<PngWriter*>(png_get_error_ptr(png))->failure_ =
        std::make_exception_ptr(Error(fmt::format("write_png: {}", message)));
    png_longjmp(png, 1);
  }

  static void on_bytes(png_structp png, png_bytep bytes, size_t count) {
    PngWriter& self = *static_cast<PngWriter*>(png_get_io_ptr(png));
    try {
      const auto piece = std::as_bytes(std::span(bytes, count));
      self.file_.insert(self.file_.end(), piece.begin(), piece.end());
    } catch (...) {
      self.failure_ = std::current_exception();
    }
    if (self.failure_) png_longjmp(png, 1);
  }

  std::vector<std::byte>& file_;
  std::exception_ptr failure_;
  png_structp png_;
  png_infop info_;
};

}  // namespace

std::vector<std::byte> encode_png(const Picture& picture, std::span<const PngText> texts) {
  check_picture("write_png", picture);
  std::vector<PngText> cleaned(texts.begin(), texts.end());
  std::vector<png_text> chunks;
  for (auto& [keyword, text] : cleaned) {
    check(!keyword.empty() && keyword.size() < 80 &&
              std::ranges::all_of(keyword, [](char c) { return c >= ' ' && c <= '~'; }),
          "write_png: a keyword must be 1 to 79 printable ASCII characters");
    text = as_utf8(text);
    // More programs read tEXt, but it cannot hold UTF-8.
    const bool ascii = std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; });
    chunks.push_back({.compression = ascii ? PNG_TEXT_COMPRESSION_NONE : PNG_ITXT_COMPRESSION_NONE,
                      .key = keyword.data(),
                      .text = text.data()});
  }
  std::vector<std::byte> file;
  PngWriter(file).encode(picture, chunks);
  return file;
}

void write_png(const std::filesystem::path& path, const Picture& picture,
               std::span<const PngText> texts) {
  const std::vector<std::byte> bytes = encode_png(picture, texts);
  OutputFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace packdot
