packdot_layer(runtime SOURCES backends.cpp device.cpp page_pool.cpp USES packdot_reference)

foreach(backend cpu cuda)
  if(TARGET packdot_${backend})
    string(TOUPPER ${backend} name)
    target_link_libraries(packdot_runtime PUBLIC packdot_${backend})
    set_property(SOURCE backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS PACKDOT_WITH_${name})
  endif()
endforeach()
