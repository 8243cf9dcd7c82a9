packdot_test(engine SOURCES batcher_test.cpp engine_test.cpp speculation_test.cpp
  ../models/tiny_model.cpp
  USES packdot_engine)
manual_example(engine packdot_engine)
