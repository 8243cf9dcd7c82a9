packdot_layer(text
  SOURCES
    added_tokens.cpp
    byte_level.cpp
    chat.cpp
    jinja/budget.cpp
    jinja/evaluator.cpp
    jinja/filters.cpp
    jinja/functions.cpp
    jinja/lexer.cpp
    jinja/methods.cpp
    jinja/operators.cpp
    jinja/parser.cpp
    jinja/print.cpp
    jinja/tests.cpp
    jinja/text.cpp
    jinja/value.cpp
    messages.cpp
    prompts.cpp
    sampler.cpp
    sentence_piece.cpp
    tokenizer.cpp
    unicode.cpp
    vocabulary.cpp
  USES packdot_io)

if(EMSCRIPTEN)
  target_sources(packdot_text PRIVATE browser/pattern.cpp browser/unicode_tables.cpp)
  packdot_javascript(text browser/text.js)
else()
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8>=10.40)
  pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
  target_sources(packdot_text PRIVATE pattern.cpp unicode_tables.cpp)
  target_link_libraries(packdot_text PUBLIC PkgConfig::pcre2 PkgConfig::utf8proc)
  # Fused multiply-adds would make a seed give other tokens on other processors.
  set_source_files_properties(sampler.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
endif()
