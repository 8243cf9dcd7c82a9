# One small program, since it is all that the build with ThreadSanitizer makes.
packdot_test(threads SOURCES engine_test.cpp team_test.cpp threads_test.cpp
  ../models/tiny_model.cpp USES packdot_engine)
