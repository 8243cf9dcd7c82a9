packdot_test(io SOURCES files_test.cpp gguf_test.cpp quantize_test.cpp USES packdot_io)
