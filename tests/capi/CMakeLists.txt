packdot_test(capi
  SOURCES boundary_test.cpp language_test.cpp ops_test.cpp ../models/tiny_model.cpp
  USES packdot_capi)
