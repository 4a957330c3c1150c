cmake_minimum_required(VERSION 3.24)
file(STRINGS bindings/torchblame/__init__.py _version REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" _version "${_version}")
project(torchblame VERSION ${_version} LANGUAGES CXX)

option(TORCHBLAME_TESTS "Build the GoogleTest suites and the test-only CUDA driver" OFF)
option(TORCHBLAME_PYTHON "Build the extension module" ON)
set(TORCHBLAME_SANITIZE "" CACHE STRING "For -fsanitize=, such as address,undefined")
set(TORCHBLAME_TORCH "" CACHE STRING "What cmake/probe_torch.py prints; found with Python if empty")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# torch's and fmt's headers take longer than any of our files, so files are compiled in groups.
option(CMAKE_UNITY_BUILD "Compile several files as one" ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

set(_torch "${TORCHBLAME_TORCH}")
if(NOT _torch)
  execute_process(COMMAND "${Python_EXECUTABLE}" -W ignore "${PROJECT_SOURCE_DIR}/cmake/probe_torch.py"
    OUTPUT_VARIABLE _torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
list(POP_FRONT _torch TORCHBLAME_TORCH_DIR TORCHBLAME_TORCH_VERSION TORCHBLAME_CXX11_ABI)
message(STATUS "Building for torch ${TORCHBLAME_TORCH_VERSION} in ${TORCHBLAME_TORCH_DIR}")
if(TORCHBLAME_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torchblame needs torch 2.11 or later, and found ${TORCHBLAME_TORCH_VERSION}")
endif()
include(cmake/Torch.cmake)
include(cmake/CheckEngine.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition -fno-plt)
add_compile_definitions(FMT_HEADER_ONLY)
include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
if(TORCHBLAME_SANITIZE)
  add_compile_options(-fsanitize=${TORCHBLAME_SANITIZE} -fno-sanitize-recover=all -O0)
  add_link_options(-fsanitize=${TORCHBLAME_SANITIZE})
endif()

# The part that needs no torch. Only its headers are on the path, for fmt.
file(GLOB _exceptions CONFIGURE_DEPENDS exceptions/*.cpp)
set(_torch_free marks op_info origin progress provenance scan trace)
list(TRANSFORM _torch_free REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/anomaly/\\1.cpp")
add_library(torchblame_core OBJECT ${_exceptions} ${_torch_free})
set_source_files_properties(${_exceptions} PROPERTIES UNITY_GROUP exceptions)
set_source_files_properties(${_torch_free} PROPERTIES UNITY_GROUP provenance)
target_include_directories(torchblame_core SYSTEM PUBLIC "${TORCHBLAME_TORCH_DIR}/include")
target_compile_definitions(torchblame_core PUBLIC _GLIBCXX_USE_CXX11_ABI=${TORCHBLAME_CXX11_ABI})
target_link_libraries(torchblame_core PUBLIC Threads::Threads)

# The build tree holds a whole package, which is importable with build/python on the path.
set(TORCHBLAME_PACKAGE_DIR "${PROJECT_BINARY_DIR}/python/torchblame")

file(GLOB _anomaly CONFIGURE_DEPENDS anomaly/*.cpp)
file(GLOB _cuda CONFIGURE_DEPENDS cuda_assert/*.cpp)
list(REMOVE_ITEM _anomaly ${_torch_free})
set_source_files_properties(${_anomaly} PROPERTIES UNITY_GROUP anomaly)
set_source_files_properties(${_cuda} PROPERTIES UNITY_GROUP cuda)
# What runs for each op and each node is one group, so that it is inlined and lies together.
set(_hot cuts engine graph host node_trace observer scope writes)
list(TRANSFORM _hot REPLACE "(.+)" "anomaly/\\1.cpp")
set_source_files_properties(${_hot} PROPERTIES UNITY_GROUP hot)
set(_kernels batches bounds kernels results tensors unboxed_kernels)
list(TRANSFORM _kernels REPLACE "(.+)" "anomaly/\\1.cpp")
set_source_files_properties(${_kernels} PROPERTIES UNITY_GROUP kernels)
foreach(_file kernel_abi.h elementwise.cuh kernels.cu predicate_prelude.cuh)
  file(READ cuda_assert/${_file} _${_file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cuda_assert/${_file})
endforeach()
configure_file(cmake/kernel_sources.cpp.in kernel_sources.cpp @ONLY)
add_library(torchblame SHARED ${_anomaly} ${_cuda} kernel_sources.cpp)
set_target_properties(torchblame torchblame_core PROPERTIES UNITY_BUILD_MODE GROUP)
target_link_libraries(torchblame PUBLIC torchblame::torch PRIVATE torchblame_core ${CMAKE_DL_LIBS})
target_link_options(torchblame PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" LINKER:-Bsymbolic-functions)
set_target_properties(torchblame PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${TORCHBLAME_PACKAGE_DIR}"
  INSTALL_RPATH "$ORIGIN/../torch/lib")

# torch's threads are libgomp's. Any other OpenMP runtime would start a second pool.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(torchblame PRIVATE -fopenmp)
  target_link_options(torchblame PRIVATE -fopenmp)
endif()

include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_LIBRARIES backtrace)
check_cxx_source_compiles("#include <backtrace.h>
  int main() { return backtrace_create_state(0, 0, 0, 0) == 0; }" TORCHBLAME_HAS_LIBBACKTRACE)
unset(CMAKE_REQUIRED_LIBRARIES)
if(TORCHBLAME_HAS_LIBBACKTRACE)
  target_compile_definitions(torchblame PRIVATE TORCHBLAME_HAS_LIBBACKTRACE)
  target_link_libraries(torchblame PRIVATE backtrace)
endif()

configure_file(cmake/torchblameConfig.cmake.in "${TORCHBLAME_PACKAGE_DIR}/cmake/torchblameConfig.cmake" @ONLY)
configure_file(cmake/Torch.cmake "${TORCHBLAME_PACKAGE_DIR}/cmake/Torch.cmake" COPYONLY)
install(TARGETS torchblame LIBRARY DESTINATION torchblame)
install(DIRECTORY include "${TORCHBLAME_PACKAGE_DIR}/cmake" DESTINATION torchblame)

if(TORCHBLAME_PYTHON)
  add_subdirectory(bindings)
endif()
if(TORCHBLAME_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
