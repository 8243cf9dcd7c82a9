find_package(CURL 7.83 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

# Apart from packdot_io, so that the library itself needs no network code.
packdot_layer(hub
  SOURCES blob.cpp cache.cpp fetch.cpp gguf_choice.cpp http.cpp locate.cpp repository.cpp settings.cpp
  USES packdot_io CURL::libcurl OpenSSL::Crypto)
