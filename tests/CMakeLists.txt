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

# A real GPU is hidden, so the default target is the processor, or under with-sim the simulated GPU.
function(register name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 ENVIRONMENT
    "TPCC_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache;TPCC_SIM=${PROJECT_BINARY_DIR}/sim;CUDA_VISIBLE_DEVICES=")
endfunction()

function(register_on_sim name program)
  if(name MATCHES "nccl|sharding" AND NOT NCCL_INCLUDE_DIR)
    register(${name} sh -c "echo 'skipped: ${name} needs the CUDA toolkit and nccl.h' && exit 77")
  elseif(TARGET sim)
    register(${name} "${PROJECT_SOURCE_DIR}/scripts/with-sim" $<TARGET_FILE:${program}> ${ARGN})
  else()
    register(${name} sh -c "echo 'skipped: ${name} needs the CUDA toolkit' && exit 77")
  endif()
endfunction()

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS test_sources)
  get_filename_component(name "${source}" NAME_WE)
  if((TARGET sim OR NOT name MATCHES "^test_sim") AND (NCCL_INCLUDE_DIR OR NOT name MATCHES "nccl"))
    add_executable(${name} "${source}")
    target_link_libraries(${name} PRIVATE test_support)
    add_dependencies(${name} tpcc)
  endif()
  if(name MATCHES "^test_sim")
    register_on_sim(${name} ${name})
  else()
    register(${name} ${name})
  endif()
endforeach()

# What these expect holds on any target.
foreach(name test_ops test_run test_train test_check test_sharding)
  register_on_sim(${name}_on_sim ${name})
endforeach()
register_on_sim(test_golden_on_sim test_golden --any-target)
register(test_golden_divided test_golden --divided)

# Counts calls to the allocator.
target_link_options(test_execution PRIVATE -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=mmap)
if(TARGET sim)
  target_link_libraries(test_sim_strictness PRIVATE sim)
endif()
if(TARGET test_sim_nccl)
  target_link_libraries(test_sim_nccl PRIVATE sim)
endif()
