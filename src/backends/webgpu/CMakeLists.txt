file(GLOB shaders CONFIGURE_DEPENDS shaders/*.wgsl)
set(embed ${PROJECT_SOURCE_DIR}/cmake/EmbedShaders.cmake)
add_custom_command(OUTPUT shader_files.cc
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/shaders -DOUTPUT=shader_files.cc
    -P ${embed}
  DEPENDS ${shaders} ${embed})

packdot_layer(webgpu
  SOURCES attention.cpp backend.cpp compress.cpp delta_net.cpp elementwise.cpp experts.cpp recorder.cpp gpu.cpp indexer.cpp
          kernel.cpp linear.cpp pages.cpp picture.cpp plan.cpp preprocessor.cpp repack.cpp rope.cpp
          lora.cpp shortlist.cpp shader_files.cc
  USES packdot_ops)

if(EMSCRIPTEN)
  target_sources(packdot_webgpu PRIVATE browser.cpp)
  packdot_javascript(webgpu browser.js)
  target_link_options(packdot_webgpu INTERFACE -sUSE_WEBGPU)
  set_source_files_properties(repack.cpp PROPERTIES COMPILE_OPTIONS -O2)  # it sees every weight
else()
  target_sources(packdot_webgpu PRIVATE native.cpp)
  target_link_libraries(packdot_webgpu PUBLIC packdot_wgpu_native)
endif()
