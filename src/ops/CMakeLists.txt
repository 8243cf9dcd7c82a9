packdot_layer(ops
  SOURCES backend.cpp compress.cpp matrix.cpp op.cpp operands.cpp rope.cpp
  USES packdot_formats)
