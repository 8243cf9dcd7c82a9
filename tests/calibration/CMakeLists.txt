packdot_test(calibration
  SOURCES feedback_test.cpp size_test.cpp token_weights_test.cpp
  USES packdot_calibration Eigen3::Eigen)
