# libtpcc.a and libtpcc.so, and the example that uses them. Both are made from one object, in which every symbol
# but the public ones is local, so that none can clash with a caller's.
file(GLOB library_sources CONFIGURE_DEPENDS api/*.c)
add_library(tpcc_public STATIC ${library_sources})
target_link_libraries(tpcc_public PRIVATE tpcc_core)
add_custom_command(
  OUTPUT libtpcc.o
  COMMAND "${CMAKE_LINKER}" -r -o libtpcc.o --whole-archive $<TARGET_FILE:tpcc_public> --no-whole-archive $<TARGET_FILE:tpcc_core>
  COMMAND "${CMAKE_OBJCOPY}" --wildcard --keep-global-symbol=tpcc_* libtpcc.o
  DEPENDS tpcc_public tpcc_core
  VERBATIM)
add_custom_target(tpcc_object DEPENDS libtpcc.o)

foreach(kind static shared)
  string(TOUPPER ${kind} keyword)
  add_library(tpcc_${kind} ${keyword} "${PROJECT_BINARY_DIR}/libtpcc.o")
  add_dependencies(tpcc_${kind} tpcc_object)
  set_target_properties(tpcc_${kind} PROPERTIES OUTPUT_NAME tpcc LINKER_LANGUAGE C)
  target_include_directories(tpcc_${kind} INTERFACE include)
  target_link_libraries(tpcc_${kind} PRIVATE ${dependencies})
endforeach()
set_target_properties(tpcc_shared PROPERTIES SOVERSION 0)
# It is never unloaded, because MPI may have to be finalized at exit.
target_link_options(tpcc_shared PRIVATE -Wl,-z,nodelete)

add_executable(grpo examples/grpo.c)
target_compile_definitions(grpo PRIVATE _POSIX_C_SOURCE=200809L)
target_include_directories(grpo SYSTEM PRIVATE "${CJSON_INCLUDE_DIR}")
target_link_libraries(grpo PRIVATE tpcc_static "${CJSON_LIBRARY}")
