find_package(CLI11 2.1 REQUIRED)
find_package(Iconv REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(editline REQUIRED IMPORTED_TARGET GLOBAL libedit)

# A library, so that the Python package has the command without a second copy of the kernels.
add_library(packdot_command STATIC
  arguments.cpp bench.cpp bench_attention.cpp bench_image.cpp bench_indexer.cpp bench_linear.cpp
  bench_memory.cpp bench_model.cpp bench_sparse.cpp chat.cpp check.cpp check_cases.cpp command.cpp
  conversation.cpp devices.cpp eval.cpp image.cpp image_inputs.cpp image_options.cpp
  image_parts.cpp image_report.cpp
  image_steps.cpp inspect.cpp kv_policy.cpp line_editor.cpp logits.cpp options.cpp quantize.cpp random_index.cpp
  run.cpp serve.cpp synthesize.cpp terminal.cpp text_file.cpp tokenize.cpp)
set_property(SOURCE check.cpp command.cpp
  PROPERTY COMPILE_DEFINITIONS PACKDOT_VERSION="${PROJECT_VERSION}")
# Optimising CLI11 is slow and gains nothing.
set_property(SOURCE arguments.cpp PROPERTY COMPILE_OPTIONS -O0)
target_include_directories(packdot_command INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
packdot_front_end(packdot_command packdot_calibration packdot_engine packdot_png)
target_link_libraries(packdot_command
  PRIVATE packdot_server CLI11::CLI11 Iconv::Iconv nlohmann_json::nlohmann_json PkgConfig::editline)

add_executable(packdot_cli main.cpp)
set_target_properties(packdot_cli PROPERTIES
  OUTPUT_NAME packdot RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(packdot_cli PRIVATE packdot_command)
