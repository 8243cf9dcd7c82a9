packdot_test(text
  SOURCES chat_test.cpp sampler_test.cpp tokenizer_test.cpp vocabulary_files_test.cpp
  USES packdot_text)
target_compile_definitions(test_text PRIVATE
  PACKDOT_TOKENIZER_VECTORS="${PROJECT_SOURCE_DIR}/../shared/vectors/tokenizer")
