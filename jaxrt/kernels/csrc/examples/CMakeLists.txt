add_executable(denoise denoise.c)
target_link_libraries(denoise PRIVATE jaxrt::static)
set_target_properties(denoise PROPERTIES C_STANDARD 99 LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
