packdot_test(calibration
  SOURCES feedback_test.cpp size_test.cpp token_weights_test.cpp
  USES packdot_calibration Eigen3::Eigen)

add_executable(staged_logits staged_logits.cpp)
target_link_libraries(staged_logits PRIVATE packdot_calibration Eigen3::Eigen)
