packdot_layer(reference
  SOURCES attention.cpp backend.cpp elementwise.cpp linear.cpp rope.cpp
  USES packdot_ops)
