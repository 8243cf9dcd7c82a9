find_package(PkgConfig REQUIRED)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8>=10.40)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

packdot_layer(text
  SOURCES
    byte_level.cpp pattern.cpp sentence_piece.cpp tokenizer.cpp unicode.cpp vocabulary.cpp
  USES packdot_io PkgConfig::pcre2 PkgConfig::utf8proc)
