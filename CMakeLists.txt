# Builds each family of kernels, jaxrt/kernels/csrc/FAMILY.cc, once per instruction set.
# Each build is a library of its own, so code for a wider set can never leak into a narrower one.
cmake_minimum_required(VERSION 3.18)
project(jaxrt LANGUAGES NONE)

option(JAXRT_SANITIZE "Build with AddressSanitizer" OFF)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No C++ compiler for the native kernels: jaxrt will run on XLA alone.")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_SHARED_LIBRARY_SUFFIX .so)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
  set(CMAKE_INSTALL_RPATH @loader_path)
else()
  set(CMAKE_INSTALL_RPATH $ORIGIN)
endif()

set(sources "${CMAKE_SOURCE_DIR}/jaxrt/kernels/csrc")
include_directories("${sources}")
include_directories(SYSTEM "${jaxlib}/include")
# Never -ffast-math: NaN and infinity must propagate.
add_compile_options(-Wall -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-strict-aliasing)
if(JAXRT_SANITIZE)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer -O1 -g1)
  add_link_options(-fsanitize=address)
endif()

set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND instruction_sets avx2 avx512)
endif()
set(avx2_flags -mavx2 -mfma -mf16c -mtune=haswell)
set(avx512_flags -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mtune=skylake-avx512)

if(SKBUILD_STATE STREQUAL "editable")
  set(destination "${CMAKE_SOURCE_DIR}/jaxrt/kernels/lib")
else()
  set(destination jaxrt/kernels/lib)
endif()

add_library(jaxrt_runtime SHARED "${sources}/runtime/processor.cc" "${sources}/runtime/team.cc")
install(TARGETS jaxrt_runtime LIBRARY DESTINATION "${destination}")

file(GLOB families CONFIGURE_DEPENDS "${sources}/*.cc")
foreach(source IN LISTS families)
  get_filename_component(family "${source}" NAME_WE)
  add_custom_target(${family})
  foreach(set IN LISTS instruction_sets)
    add_library(${family}_${set} SHARED "${source}")
    target_compile_options(${family}_${set} PRIVATE ${${set}_flags})
    target_link_libraries(${family}_${set} PRIVATE jaxrt_runtime)
    add_dependencies(${family} ${family}_${set})
    install(TARGETS ${family}_${set} LIBRARY DESTINATION "${destination}")
  endforeach()
endforeach()
