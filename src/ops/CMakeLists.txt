packdot_layer(ops SOURCES backend.cpp matrix.cpp op.cpp operands.cpp USES packdot_formats)
