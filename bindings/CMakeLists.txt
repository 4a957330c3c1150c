file(GLOB _sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_C MODULE WITH_SOABI ${_sources})
target_link_libraries(_C PRIVATE torchblame "${TORCHBLAME_TORCH_DIR}/lib/libtorch_python.so")
target_compile_options(_C PRIVATE -Wno-attributes)
set_target_properties(_C PROPERTIES
  UNITY_BUILD_BATCH_SIZE 0
  LIBRARY_OUTPUT_DIRECTORY "${TORCHBLAME_PACKAGE_DIR}"
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")

file(CONFIGURE OUTPUT "${TORCHBLAME_PACKAGE_DIR}/_built_for.py" CONTENT
  "TORCH_VERSION = \"@TORCHBLAME_TORCH_VERSION@\"\nCXX11_ABI = @TORCHBLAME_CXX11_ABI@\n")

install(TARGETS _C LIBRARY DESTINATION torchblame)
install(DIRECTORY torchblame DESTINATION . PATTERN __pycache__ EXCLUDE)
install(FILES "${TORCHBLAME_PACKAGE_DIR}/_built_for.py" DESTINATION torchblame)
install(FILES torchblame.pth DESTINATION .)
