# Defines torchblame::torch from the torch package in TORCHBLAME_TORCH_DIR. find_package(Torch) is
# of no use here: for a CUDA build of torch it demands a CUDA toolkit.
if(NOT TARGET torchblame::torch)
  add_library(torchblame::torch INTERFACE IMPORTED)
  set(_libraries c10 torch_cpu)
  list(TRANSFORM _libraries REPLACE "(.+)" "${TORCHBLAME_TORCH_DIR}/lib/lib\\1.so")
  set_target_properties(torchblame::torch PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES
      "${TORCHBLAME_TORCH_DIR}/include;${TORCHBLAME_TORCH_DIR}/include/torch/csrc/api/include"
    INTERFACE_LINK_LIBRARIES "${_libraries}"
    INTERFACE_COMPILE_DEFINITIONS "_GLIBCXX_USE_CXX11_ABI=1"
    INTERFACE_COMPILE_FEATURES cxx_std_20)
endif()
