# These build on the op cases, and so join their program.
target_sources(test_ops PRIVATE fetch_test.cpp folded_test.cpp shapes_test.cpp streams_test.cpp)
