# Makes site/: the page, and in site/packdot/ the module, which is all that another page needs.
set(site ${PROJECT_BINARY_DIR}/site)

# These go through every weight as it is loaded.
foreach(layer core formats)
  target_compile_options(packdot_${layer} PRIVATE -O2)
endforeach()

add_executable(packdot_web
  bindings/chat.cpp bindings/image_fields.cpp bindings/images.cpp bindings/messages.cpp
  bindings/serve.cpp)
packdot_front_end(packdot_web packdot_models)
target_link_libraries(packdot_web PRIVATE nlohmann_json::nlohmann_json)
packdot_javascript(web bindings/messages.js)
set_target_properties(packdot_web PROPERTIES
  OUTPUT_NAME core RUNTIME_OUTPUT_DIRECTORY ${site}/packdot)
target_link_options(packdot_web PRIVATE
  # Above -O1 the link runs wasm-opt, and conda-forge's is too old for its Emscripten.
  -O1
  # Its C library comes compiled only with assertions, and another would take a minute to build.
  -sASSERTIONS
  --no-entry -sEXPORT_ES6 -sENVIRONMENT=worker -sDYNAMIC_EXECUTION=0
  # The core waits for the GPU as it does natively, while the worker's event loop goes on.
  -sJSPI -sJSPI_EXPORTS=packdot_serve -Wno-experimental
  -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=4GB -sSTACK_SIZE=8MB
  -sEXPORTED_FUNCTIONS=_packdot_serve,_free
  -sEXPORTED_RUNTIME_METHODS=FS,stringToNewUTF8
  -lidbfs.js -lworkerfs.js)

foreach(file
    index.html
    packdot/connection.js packdot/download.js packdot/download_cache.js packdot/files.js
    packdot/hub_files.js packdot/images.js packdot/model.js packdot/packdot.d.ts packdot/packdot.js
    packdot/text_cache.js packdot/worker.js
    page/chat.js page/downloads.js page/main.js page/panel.js page/picture.js page/style.css)
  configure_file(${file} ${site}/${file} COPYONLY)
endforeach()
