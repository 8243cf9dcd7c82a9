packdot_test(formats SOURCES layouts_test.cpp quantize_test.cpp slices_test.cpp unpack_test.cpp USES packdot_formats)

packdot_test(weights_vectors SOURCES vectors_test.cpp USES packdot_io packdot_runtime LABELS vectors)
target_compile_definitions(test_weights_vectors
  PRIVATE PACKDOT_DEFAULT_VECTORS="${PROJECT_SOURCE_DIR}/tests/vectors")

packdot_test(kv_formats SOURCES kv_format_test.cpp kv_page_test.cpp USES packdot_formats)

packdot_test(kv_vectors SOURCES kv_vector_file.cpp kv_vectors_test.cpp vector_file.cpp
  ../runtime/kv_vectors_test.cpp
  USES packdot_io packdot_runtime LABELS vectors)
target_compile_definitions(test_kv_vectors
  PRIVATE PACKDOT_DEFAULT_VECTORS="${PROJECT_SOURCE_DIR}/tests/vectors")
