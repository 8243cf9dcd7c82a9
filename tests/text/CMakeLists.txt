packdot_test(text
  SOURCES answer_parser_test.cpp chat_test.cpp sampler_test.cpp tokenizer_test.cpp tools_test.cpp
          vocabulary_files_test.cpp
  USES packdot_text)
if(PACKDOT_GRAMMAR)
  target_sources(test_text PRIVATE grammar_test.cpp)
endif()
target_compile_definitions(test_text PRIVATE
  PACKDOT_TOKENIZER_VECTORS="${PROJECT_SOURCE_DIR}/../shared/vectors/tokenizer")
