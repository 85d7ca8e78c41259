add_subdirectory(sim)

find_path(CMOCKA_INCLUDE_DIR cmocka.h)
find_library(CMOCKA_LIBRARY cmocka)
if(NOT CMOCKA_INCLUDE_DIR OR NOT CMOCKA_LIBRARY)
  message(STATUS "cmocka is missing, so the tests are not built; scripts/test installs it")
  return()
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_include_directories(test_support SYSTEM PUBLIC "${CMOCKA_INCLUDE_DIR}")
target_compile_definitions(test_support PUBLIC "SOURCE_FOLDER=\"${PROJECT_SOURCE_DIR}\""
                                               "TPCC_COMMAND=\"${PROJECT_BINARY_DIR}/tpcc\"")
target_link_libraries(test_support PUBLIC tpcc_core "${CMOCKA_LIBRARY}")

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS test_sources)
  get_filename_component(name "${source}" NAME_WE)
  add_executable(${name} "${source}")
  target_link_libraries(${name} PRIVATE test_support)
  add_dependencies(${name} tpcc)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "TPCC_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache"
                                          SKIP_RETURN_CODE 77 TIMEOUT 900)
endforeach()

# Counts calls to the allocator.
target_link_options(test_execution PRIVATE -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=mmap)
