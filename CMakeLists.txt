cmake_minimum_required(VERSION 3.25)
project(torch_fuser LANGUAGES CXX)

set(FUSER_OPTIMIZATION "-O2" CACHE STRING "The optimization flag. -O1 builds faster.")
set(FUSER_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined.")
set(FUSER_PACKAGE_DIR "${PROJECT_SOURCE_DIR}/torch_fuser" CACHE PATH "Where the libraries land.")
option(FUSER_BUILD_TORCH "Build libtorch_fuser.so and the Python module." ON)
option(FUSER_BUILD_TESTS "Build fuser_tests, which needs GoogleTest." ON)
option(FUSER_BUILD_FUZZERS "Build the libFuzzer programs of test/fuzz, which needs Clang." OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(${FUSER_OPTIMIZATION} -Wall -Wextra -Werror=switch -Wno-missing-field-initializers
                    -fno-semantic-interposition -fvisibility-inlines-hidden)
if(FUSER_SANITIZE)
  add_compile_options(-g -fsanitize=${FUSER_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${FUSER_SANITIZE})
endif()
if(FUSER_BUILD_FUZZERS)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # The sloppiness is what ccache asks for to work with precompiled headers.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()

find_package(Threads REQUIRED)

# The compiler itself: everything that needs neither PyTorch nor Python.
set(core_sources)
foreach(folder support ir id_model program passes flat scheduler segmenter lowering codegen runtime)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/${folder}/*.cpp)
  list(APPEND core_sources ${sources})
endforeach()
file(GLOB device_headers CONFIGURE_DEPENDS csrc/codegen/device/*)
add_custom_command(
  OUTPUT prelude.cpp
  COMMAND ${CMAKE_COMMAND} -DHEADERS=${PROJECT_SOURCE_DIR}/csrc/codegen/device -DOUTPUT=prelude.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS cmake/embed.cmake ${device_headers}
  COMMENT "Embedding the device headers")
add_library(fuser_core STATIC ${core_sources} prelude.cpp)
target_include_directories(fuser_core PUBLIC csrc)
target_link_libraries(fuser_core PUBLIC ${CMAKE_DL_LIBS} Threads::Threads)
target_precompile_headers(fuser_core PRIVATE
  <algorithm> <functional> <map> <memory> <mutex> <optional> <set> <span> <sstream> <string>
  <unordered_map> <unordered_set> <variant> <vector>)

if(FUSER_BUILD_TORCH)
  include(cmake/torch_libraries.cmake)
endif()

if(FUSER_BUILD_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS test/cpp/*.cpp)
  if(test_sources)
    add_executable(fuser_tests ${test_sources})
    target_compile_options(fuser_tests PRIVATE -O0)  # halves the time that a test file takes to build
    target_link_libraries(fuser_tests PRIVATE fuser_core GTest::gtest_main GTest::gmock)
    target_precompile_headers(fuser_tests PRIVATE <gmock/gmock.h> <gtest/gtest.h>)
  endif()
endif()

if(FUSER_BUILD_FUZZERS)
  file(GLOB fuzzer_sources CONFIGURE_DEPENDS test/fuzz/*.cpp)
  foreach(source ${fuzzer_sources})
    cmake_path(GET source STEM fuzzer)
    add_executable(${fuzzer} ${source})
    target_link_libraries(${fuzzer} PRIVATE fuser_core -fsanitize=fuzzer)
  endforeach()
endif()
