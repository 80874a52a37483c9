# Builds the library of jaxrt/kernels/csrc, and links the same code once more behind XLA's interface.
cmake_minimum_required(VERSION 3.18)
project(jaxrt_python LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No C++ compiler for the native kernels: jaxrt will run on XLA alone.")
  return()
endif()
enable_language(C CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib")
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib")
add_subdirectory(jaxrt/kernels/csrc)

add_library(jaxrt_xla SHARED jaxrt/kernels/csrc/xla/handler.cc jaxrt/kernels/csrc/xla/team.cc)
target_include_directories(jaxrt_xla SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(jaxrt_xla PRIVATE jaxrt_options jaxrt_static)
set_target_properties(jaxrt_xla PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
set_target_properties(jaxrt_xla jaxrt_shared PROPERTIES SUFFIX .so)

if(SKBUILD_STATE STREQUAL "editable")
  set(destination "${CMAKE_SOURCE_DIR}/jaxrt/kernels/lib")
else()
  set(destination jaxrt/kernels/lib)
endif()
install(TARGETS jaxrt_xla jaxrt_shared jaxrt_static DESTINATION "${destination}")
