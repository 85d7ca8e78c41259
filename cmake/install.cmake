# `cmake --install`, and the Debian package that `cpack` makes.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_custom_command(
  OUTPUT tpcc.1 tpcc.bash
  COMMAND tpcc print man > tpcc.1
  COMMAND tpcc print completion > tpcc.bash
  DEPENDS tpcc)
add_custom_target(references ALL DEPENDS tpcc.1 tpcc.bash)

# Both package files find the prefix from where they lie, so an installation can be moved.
file(RELATIVE_PATH include_from_lib "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/tpcc.pc.in tpcc.pc @ONLY)
configure_file(cmake/tpccConfig.cmake.in package/tpccConfig.cmake @ONLY)
write_basic_package_version_file(package/tpccConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS tpcc tpcc_static tpcc_shared)
install(FILES api/tpcc.h TYPE INCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/tpcc.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/tpcc")
install(FILES "${PROJECT_BINARY_DIR}/tpcc.1" DESTINATION "${CMAKE_INSTALL_MANDIR}/man1")
install(FILES "${PROJECT_BINARY_DIR}/tpcc.bash" DESTINATION "${CMAKE_INSTALL_DATADIR}/bash-completion/completions" RENAME tpcc)
install(DIRECTORY models examples DESTINATION "${CMAKE_INSTALL_DATADIR}/tpcc" PATTERN __pycache__ EXCLUDE)
install(PROGRAMS python/convert_checkpoint.py python/make_conversations.py python/make_tokens.py
        DESTINATION "${CMAKE_INSTALL_DATADIR}/tpcc/python")
install(FILES python/spare_inputs.py DESTINATION "${CMAKE_INSTALL_DATADIR}/tpcc/python")
install(DIRECTORY python/tpcc DESTINATION "${CMAKE_INSTALL_DATADIR}/tpcc/python" PATTERN __pycache__ EXCLUDE)
install(FILES docs/model.schema.json DESTINATION "${CMAKE_INSTALL_DATADIR}/tpcc")
install(FILES README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The tpcc project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "gcc | clang, libc6-dev")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "openmpi-bin, libcjson-dev, zlib1g-dev")
file(WRITE "${PROJECT_BINARY_DIR}/triggers" "activate-noawait ldconfig\n")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA "${PROJECT_BINARY_DIR}/triggers")
include(CPack)
