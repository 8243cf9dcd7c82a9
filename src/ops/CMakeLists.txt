packdot_layer(ops
  SOURCES backend.cpp compress.cpp delta_net.cpp expert_checks.cpp features.cpp image_checks.cpp
          index_checks.cpp index_tasks.cpp matrix.cpp op.cpp operands.cpp rope.cpp
  USES packdot_formats)
