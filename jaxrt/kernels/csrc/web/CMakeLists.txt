# The library as a JavaScript module, with a page that runs it. Serve this folder of the build as it is.
set(exports malloc free)
foreach(name last_error open_memory verify notes pulse input_count output_count variant_count input
             output output_bytes start reset stop run push flush)
  list(APPEND exports jaxrt_${name})
endforeach()
list(JOIN exports ",_" exports)

file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_executable(jaxrt_web "${CMAKE_CURRENT_BINARY_DIR}/empty.cc")
target_link_libraries(jaxrt_web PRIVATE jaxrt_static)
target_link_options(jaxrt_web PRIVATE --no-entry -sMODULARIZE -sEXPORT_ES6 -sENVIRONMENT=web,worker
  -sWASM_BIGINT -sALLOW_MEMORY_GROWTH -sTOTAL_STACK=1MB -sFILESYSTEM=0 -sEXPORTED_FUNCTIONS=_${exports}
  -sEXPORTED_RUNTIME_METHODS=UTF8ToString,HEAPU8)
set_target_properties(jaxrt_web PROPERTIES OUTPUT_NAME engine)

foreach(file index.html page.js wav.js jaxrt.js)
  configure_file(${file} ${file} COPYONLY)
endforeach()
