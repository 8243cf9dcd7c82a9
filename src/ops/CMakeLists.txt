packdot_layer(ops
  SOURCES backend.cpp compress.cpp index_checks.cpp index_tasks.cpp matrix.cpp op.cpp operands.cpp
          rope.cpp
  USES packdot_formats)
