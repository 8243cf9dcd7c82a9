find_package(Boost 1.74 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
file(READ page.html page)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)

# The APIs know nothing of sockets, so a fuzzer can call them.
add_library(packdot_api STATIC
  access.cpp call.cpp chat_completions.cpp choice_writer.cpp completions.cpp embeddings.cpp form.cpp
  image_api.cpp image_request.cpp messages.cpp metrics.cpp responses.cpp routes.cpp settings.cpp
  text_api.cpp)
packdot_front_end(packdot_api packdot_engine packdot_png)
target_include_directories(packdot_api PUBLIC . PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(packdot_api
  PRIVATE Boost::headers nlohmann_json::nlohmann_json PkgConfig::prometheus)
# Formatting is a small part of a request, and optimising it fully takes minutes.
target_compile_options(packdot_api PRIVATE $<$<CONFIG:Release>:-O1>)

if(PACKDOT_COMMAND)
  add_library(packdot_server STATIC http_server.cpp http_session.cpp)
  packdot_front_end(packdot_server)
  target_link_libraries(packdot_server PUBLIC packdot_api PRIVATE Boost::headers)
  # Boost 1.74's coroutines do not compile with newer standard libraries, and none is used.
  target_compile_definitions(packdot_server PRIVATE BOOST_ASIO_DISABLE_CO_AWAIT)
  target_compile_options(packdot_server PRIVATE $<$<CONFIG:Release>:-O1>)
endif()
