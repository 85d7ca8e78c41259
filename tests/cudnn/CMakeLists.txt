# The driver that test_cudnn_plans puts behind the real cuDNN. Its functions' names come from the toolkit's stub.
find_file(CUDA_DRIVER_STUB libcuda.so HINTS "${CUDA_INCLUDE_DIR}/.." PATH_SUFFIXES lib64/stubs lib/stubs NO_DEFAULT_PATH)
if(NOT CUDA_DRIVER_STUB)
  return()
endif()

file(STRINGS "${CUDA_DRIVER_STUB}" names REGEX "^cu[A-Z][A-Za-z0-9_]+$")
list(REMOVE_DUPLICATES names)
list(TRANSFORM names REPLACE "^(cuLibraryLoadData|cuLibraryGetKernel|cuKernelGetFunction)$" "GIVES_HANDLE(\\1)")
list(TRANSFORM names REPLACE "^(cu.*SetAttribute|cuLibraryUnload)$" "SUCCEEDS(\\1)")
list(TRANSFORM names REPLACE "^(cu.*)$" "FAILS(\\1)")
list(JOIN names "\n" functions)
file(GENERATE OUTPUT idle_driver_functions.h CONTENT "${functions}\n")

add_library(idle_driver SHARED idle_driver.c)
target_include_directories(idle_driver SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
set_target_properties(idle_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_compile_definitions(test_cudnn_plans PRIVATE "IDLE_DRIVER=\"$<TARGET_FILE:idle_driver>\"")
add_dependencies(test_cudnn_plans idle_driver)
