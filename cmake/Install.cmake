# `cmake --install` and `cpack`: the shared library, its headers, and the command.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS packdot_shared EXPORT packdot INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/packdot TYPE INCLUDE)
install(FILES CHANGELOG.md LICENSE README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
if(PACKDOT_COMMAND)
  install(TARGETS packdot_cli)
endif()

# The library's own dependencies are private, so the exported target is the whole package.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/packdot)
install(EXPORT packdot NAMESPACE packdot:: FILE packdot-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(packdot-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/packdot-config-version.cmake DESTINATION ${package_folder})

# Its paths start from the file itself, so that an archive can be unpacked anywhere.
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT packdot.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@to_headers@

Name: packdot
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lpackdot
]])
install(FILES ${PROJECT_BINARY_DIR}/packdot.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME
    packdot-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
