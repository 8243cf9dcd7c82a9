packdot_test(ops
  SOURCES attention_test.cpp checks_test.cpp compress_test.cpp decode_step_test.cpp
          delta_net_test.cpp elementwise_test.cpp experts_case.cpp experts_test.cpp harness.cpp
          image_cases.cpp image_test.cpp indexer_test.cpp
          linear_case.cpp linear_test.cpp non_finite_test.cpp prologue_test.cpp random_test.cpp
          packed_attention_test.cpp pages_test.cpp shortlist_test.cpp reference_test.cpp
          rope_test.cpp sample_test.cpp sparse_attention_test.cpp window_test.cpp
          activation_test.cpp causal_convolution_test.cpp float_index_test.cpp head_linear_test.cpp
          lora_test.cpp mask_test.cpp residual_test.cpp sinks_test.cpp transposed_linear_test.cpp
          wide_heads_test.cpp
  USES packdot_runtime
  LABELS ops)

packdot_test(indexer_vectors SOURCES harness.cpp indexer_vectors_test.cpp ../formats/vector_file.cpp
  USES packdot_io packdot_runtime LABELS vectors)
target_compile_definitions(test_indexer_vectors
  PRIVATE PACKDOT_DEFAULT_VECTORS="${PROJECT_SOURCE_DIR}/tests/vectors")
