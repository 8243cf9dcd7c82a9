# These build on the op cases, and so join their program.
target_sources(test_ops PRIVATE limits_test.cpp memory_test.cpp preprocessor_test.cpp)
