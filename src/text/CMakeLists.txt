packdot_layer(text
  SOURCES
    added_tokens.cpp
    byte_level.cpp
    answer_parser.cpp
    calls/gemma.cpp
    calls/harmony.cpp
    calls/json.cpp
    calls/xml.cpp
    chat.cpp
    chat_grammar.cpp
    chat_repairs.cpp
    chat_variables.cpp
    grammar/schema.cpp
    grammar/source.cpp
    grammar/structure.cpp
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
    ranked_merges.cpp
    sampler.cpp
    sentence_piece.cpp
    tokenizer.cpp
    tool_syntax.cpp
    unicode.cpp
    vocabulary.cpp
  USES packdot_io packdot_ops)

if(PACKDOT_GRAMMAR)
  target_sources(packdot_text PRIVATE grammar/compiler.cpp)
  set_property(SOURCE grammar/compiler.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(packdot_text PRIVATE packdot_xgrammar)
else()
  target_sources(packdot_text PRIVATE grammar/absent.cpp)
endif()

if(EMSCRIPTEN)
  target_sources(packdot_text PRIVATE browser/pattern.cpp browser/unicode_tables.cpp)
  packdot_javascript(text browser/text.js)
else()
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8>=10.40)
  pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
  target_sources(packdot_text PRIVATE pattern.cpp unicode_tables.cpp)
  target_link_libraries(packdot_text PUBLIC PkgConfig::pcre2 PkgConfig::utf8proc)
endif()
