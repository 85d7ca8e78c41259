# The simulated device is laid out like a toolkit, as build/sim/lib64, with one library under three names.
find_path(CUDA_INCLUDE_DIR cublasLt.h HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
          PATH_SUFFIXES include)
if(NOT CUDA_INCLUDE_DIR)
  message(STATUS "The CUDA toolkit is missing, so the simulated device is not built")
  return()
endif()

file(GLOB sim_sources CONFIGURE_DEPENDS *.c)
add_library(sim SHARED ${sim_sources})
target_include_directories(sim PRIVATE ..)
target_include_directories(sim SYSTEM PUBLIC "${CUDA_INCLUDE_DIR}")
target_compile_options(sim PRIVATE -frounding-math -ffp-contract=off -fno-semantic-interposition)
target_link_libraries(sim PRIVATE tpcc_core)
target_link_options(sim PRIVATE -Wl,-Bsymbolic -Wl,--exclude-libs,ALL)
set_target_properties(tpcc_core PROPERTIES POSITION_INDEPENDENT_CODE ON)
set_target_properties(sim PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/sim/lib64")
foreach(name libcublasLt.so.13 libcublasLt.so.12 libnvtx3interop.so.1)
  add_custom_command(TARGET sim POST_BUILD
                     COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1 "${PROJECT_BINARY_DIR}/sim/lib64/${name}")
endforeach()
