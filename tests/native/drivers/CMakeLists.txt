# The programs that scripts/check-native runs. They take the library as a user's project would.
cmake_minimum_required(VERSION 3.18)
project(drivers LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 17)

add_subdirectory(../../../jaxrt/kernels/csrc jaxrt)

foreach(driver fuzz threads replay)
  add_executable(${driver} ${driver}.cc)
  target_compile_options(${driver} PRIVATE -Wall -O1)
  target_link_libraries(${driver} PRIVATE jaxrt::static)
endforeach()
# For the checksum, and the names of the kernels.
target_include_directories(fuzz PRIVATE ../../../jaxrt/kernels/csrc)
if(EMSCRIPTEN)
  target_link_options(replay PRIVATE -sNODERAWFS -sSINGLE_FILE -sALLOW_MEMORY_GROWTH -sEXIT_RUNTIME)
endif()
