# These are the files from which libtorchblame.so has its renderer too.
set(_renderer report/history.cpp report/text.cpp wording/loss_text.cpp wording/render.cpp)
list(TRANSFORM _renderer PREPEND "${PROJECT_SOURCE_DIR}/exceptions/")
Python_add_library(_viewer MODULE WITH_SOABI module.cpp ${_renderer})
# torch's headers are on the path only for fmt and pybind11.
target_include_directories(_viewer SYSTEM PRIVATE "${TORCHBLAME_TORCH_DIR}/include")
# The module serves every torch, so its pybind11 must share no state with torch's.
target_compile_definitions(_viewer PRIVATE PYBIND11_COMPILER_TYPE="torchblame")
target_compile_options(_viewer PRIVATE -Wno-attributes $<$<CONFIG:Release>:-O1>)
set_target_properties(_viewer PROPERTIES
  UNITY_BUILD_BATCH_SIZE 0
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
install(TARGETS _viewer LIBRARY DESTINATION torchblame)
