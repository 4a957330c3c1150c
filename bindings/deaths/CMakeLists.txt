Python_add_library(_deaths MODULE WITH_SOABI module.cpp)
target_link_libraries(_deaths PRIVATE torchblame_reports)
# The module serves every torch, so its pybind11 must share no state with torch's.
target_compile_definitions(_deaths PRIVATE PYBIND11_COMPILER_TYPE="torchblame")
target_compile_options(_deaths PRIVATE -Wno-attributes $<$<CONFIG:Release>:-O0>)
target_link_options(_deaths PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(_deaths PROPERTIES CXX_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}" INSTALL_RPATH "")
install(TARGETS _deaths LIBRARY DESTINATION torchblame)
