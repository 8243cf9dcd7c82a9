packdot_layer(ops
  SOURCES backend.cpp compress.cpp delta_net.cpp expert_checks.cpp features.cpp image_checks.cpp
          index_checks.cpp index_tasks.cpp lora.cpp matrix.cpp op.cpp operands.cpp residual_checks.cpp
          rope.cpp sample.cpp
  USES packdot_formats)
# Fused multiply-adds would make a seed give other tokens on other processors.
set_source_files_properties(sample.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
