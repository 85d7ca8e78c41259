cmake_minimum_required(VERSION 3.16)
file(STRINGS src/base/common.h version REGEX "define TPCC_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(tpcc VERSION ${version} DESCRIPTION "A compiler of fused native training steps" LANGUAGES C)

option(TPCC_TESTS "Build the tests and the simulated GPU" ON)
option(TPCC_WERROR "Treat warnings as errors" OFF)
option(TPCC_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Rules share one signature whether or not they use every argument, and tables leave out zero fields.
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes
                    -Wno-unused-parameter -Wno-missing-field-initializers)
if(TPCC_WERROR)
  add_compile_options(-Werror)
endif()
if(TPCC_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
find_package(ZLIB)
find_path(CJSON_INCLUDE_DIR cjson/cJSON.h)
find_library(CJSON_LIBRARY cjson)
if(NOT ZLIB_FOUND OR NOT CJSON_INCLUDE_DIR OR NOT CJSON_LIBRARY)
  message(FATAL_ERROR "tpcc needs cJSON and zlib: install libcjson-dev and zlib1g-dev, or run scripts/build")
endif()

# Kernel templates, importer templates and the module library are compiled into the program.
set(embedded_entries "")
set(embedded_paths "")
macro(embed prefix folder)
  file(GLOB paths CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/[a-z]*")
  foreach(path IN LISTS paths)
    get_filename_component(name "${path}" NAME)
    list(APPEND embedded_entries "${prefix}/${name}=${path}")
    list(APPEND embedded_paths "${path}")
  endforeach()
endmacro()
embed(shared src/codegen/templates)
embed(cpu src/codegen/cpu/templates)
embed(cuda src/codegen/cuda/templates)
list(APPEND embedded_entries "cuda/gemm.h=${PROJECT_SOURCE_DIR}/src/base/gemm.h")
list(APPEND embedded_paths src/base/gemm.h)
embed(import src/frontend/import/templates)
embed(cli src/cli/templates)
embed(std models/std)
string(REPLACE ";" "|" embedded_entries "${embedded_entries}")
add_custom_command(
  OUTPUT embedded_files.c
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${embedded_entries}" -DOUTPUT=embedded_files.c
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${embedded_paths} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" src/*.c)
list(FILTER core_sources EXCLUDE REGEX "^src/(cli|library)/|/templates/")
add_library(tpcc_core STATIC ${core_sources} embedded_files.c)
target_compile_definitions(tpcc_core PUBLIC _GNU_SOURCE)
target_include_directories(tpcc_core PUBLIC src)
target_include_directories(tpcc_core SYSTEM PRIVATE "${CJSON_INCLUDE_DIR}")
set(dependencies "${CJSON_LIBRARY}" ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS} m)
target_link_libraries(tpcc_core PUBLIC ${dependencies})

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_library(tpcc_cli OBJECT ${cli_sources})
target_link_libraries(tpcc_cli PUBLIC tpcc_core)
add_executable(tpcc)
target_link_libraries(tpcc PRIVATE tpcc_cli)

include(cmake/library.cmake)
include(cmake/install.cmake)

if(TPCC_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
