target_link_libraries(bindings PRIVATE torchblame::torch Python::Module)
target_compile_options(bindings PRIVATE -Wno-attributes)
set_target_properties(bindings PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
# Ninja puts off whatever fewer steps are waiting for, so the library has to wait for these too.
add_dependencies(torchblame bindings)

Python_add_library(_C MODULE WITH_SOABI $<TARGET_OBJECTS:bindings>)
target_link_libraries(_C PRIVATE torchblame "${TORCHBLAME_TORCH_DIR}/lib/libtorch_python.so")
install(TARGETS _C LIBRARY DESTINATION "${TORCHBLAME_BINARY_DIR}")

add_subdirectory(deaths)
