packdot_test(models
  SOURCES evaluation_test.cpp generate_test.cpp language_model_test.cpp tiny_model.cpp
  USES packdot_models)
