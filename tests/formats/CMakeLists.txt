packdot_test(formats SOURCES layouts_test.cpp quantize_test.cpp unpack_test.cpp USES packdot_formats)

packdot_test(weights_vectors SOURCES vectors_test.cpp USES packdot_io packdot_runtime LABELS vectors)
target_compile_definitions(test_weights_vectors
  PRIVATE PACKDOT_DEFAULT_VECTORS="${PROJECT_SOURCE_DIR}/tests/vectors")
