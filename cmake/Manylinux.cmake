# `./run dist` passes this as CMAKE_PROJECT_INCLUDE, for binaries that run on other machines.
set(TORCHBLAME_PORTABLE ON)
add_compile_options("-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=" "-ffile-prefix-map=${TORCHBLAME_TORCH_DIR}=/torch")

if(TORCHBLAME_TOOLCHAIN)
  # The oldest C++ library that we support provides all that it has. The few newer functions are
  # linked in, and stay private. Both come before torch, which exports some of those by accident.
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libstdc++.a
    OUTPUT_VARIABLE _newer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  link_libraries("${TORCHBLAME_TOOLCHAIN}/oldest/lib/libstdc++.so.6" "${_newer}" pthread)
  add_link_options(LINKER:--exclude-libs,ALL LINKER:--enable-new-dtags)
endif()
