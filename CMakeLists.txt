cmake_minimum_required(VERSION 3.24)
file(STRINGS bindings/torchblame/__init__.py _version REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" _version "${_version}")
project(torchblame VERSION ${_version} LANGUAGES CXX)

option(TORCHBLAME_TESTS "Build the GoogleTest suites" OFF)
option(TORCHBLAME_PYTHON "Build the extension module" ON)
set(TORCHBLAME_SANITIZE "" CACHE STRING "For -fsanitize=, such as address,undefined")
set(TORCHBLAME_TORCH_DIR "" CACHE PATH "The folder of the torch package; Python's if empty")
set(TORCHBLAME_SOURCE_ARCHIVE "" CACHE FILEPATH "Installed, for building for another torch")
string(COMPARE NOTEQUAL "${CMAKE_SYSTEM_NAME}" Linux _cannot_watch)
option(TORCHBLAME_VIEWER_ONLY "Build only what opens stored reports" ${_cannot_watch})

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

include(cmake/TorchBuild.cmake)
if(NOT TORCHBLAME_TORCH_DIR)
  torchblame_torch_of_python("${Python_EXECUTABLE}" TORCHBLAME_TORCH_DIR)
endif()
torchblame_identify_torch("${TORCHBLAME_TORCH_DIR}" TORCHBLAME_TORCH_VERSION TORCHBLAME_TORCH_BUILD)
message(STATUS "Building for torch ${TORCHBLAME_TORCH_VERSION} in ${TORCHBLAME_TORCH_DIR}")
if(TORCHBLAME_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torchblame needs torch 2.11 or later, and found ${TORCHBLAME_TORCH_VERSION}")
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  # GCC suspects each reference that a function returns after it has taken a temporary.
  add_compile_options(-Wno-dangling-reference)
endif()
add_compile_definitions(FMT_HEADER_ONLY)
include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
if(TORCHBLAME_TESTS OR TORCHBLAME_SANITIZE)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()
if(TORCHBLAME_SANITIZE)
  add_compile_options(-fsanitize=${TORCHBLAME_SANITIZE} -fno-sanitize-recover=all -O0)
  add_link_options(-fsanitize=${TORCHBLAME_SANITIZE})
endif()

if(TORCHBLAME_PYTHON)
  add_subdirectory(bindings/viewer)
  install(DIRECTORY bindings/torchblame DESTINATION . PATTERN __pycache__ EXCLUDE)
  install(FILES bindings/torchblame.pth DESTINATION .)
  if(TORCHBLAME_SOURCE_ARCHIVE)
    install(FILES "${TORCHBLAME_SOURCE_ARCHIVE}" DESTINATION torchblame OPTIONAL)
  endif()
endif()
if(TORCHBLAME_VIEWER_ONLY)
  return()
endif()

include(cmake/Torch.cmake)
include(cmake/CheckEngine.cmake)
add_compile_options(-fno-semantic-interposition -fno-plt)

# Compiles the files that match the patterns as one unit, and adds them to the list named `sources`.
# A file that is in several groups belongs to the last.
function(compile_together sources group)
  file(GLOB_RECURSE _files CONFIGURE_DEPENDS ${ARGN})
  set_source_files_properties(${_files} PROPERTIES UNITY_GROUP ${group})
  list(APPEND ${sources} ${_files})
  list(REMOVE_DUPLICATES ${sources})
  set(${sources} ${${sources}} PARENT_SCOPE)
endfunction()

compile_together(_sources anomaly anomaly/*.cpp)
compile_together(_sources nonfinite anomaly/record/*.cpp anomaly/graph/*.cpp anomaly/nonfinite/*.cpp)
compile_together(_sources findings anomaly/findings/*.cpp anomaly/explain/memory_*.cpp
  anomaly/death/*.cpp)
compile_together(_sources ranks anomaly/record/collective_calls.cpp anomaly/stall/*.cpp)
compile_together(_sources cuda cuda_assert/*.cpp)
# What runs for each op and each node is compiled together, so that it is inlined.
compile_together(_sources hot anomaly/base/blocks.cpp anomaly/base/frontend.cpp
  anomaly/base/switches.cpp anomaly/record/node_trace.cpp anomaly/record/*log.cpp
  anomaly/record/lines.cpp  anomaly/record/running_op.cpp anomaly/record/writes.cpp anomaly/nonfinite/deferred/deferral.cpp
  anomaly/observer/observer.cpp anomaly/session/engine.cpp)
compile_together(_sources dispatch anomaly/observer/*dispatch.cpp anomaly/observer/results.cpp
  anomaly/record/batches.cpp anomaly/ops/bounds.cpp anomaly/tensors/tensors.cpp)

# Ninja starts with the target that is declared first, and this one takes longest.
if(TORCHBLAME_PYTHON)
  file(GLOB _bindings CONFIGURE_DEPENDS bindings/cpython/*.cpp bindings/module/*.cpp)
  add_library(bindings OBJECT ${_bindings})
endif()

# These two parts need no torch. Its headers are on the path only for fmt.
compile_together(_reports exceptions exceptions/*.cpp)
add_library(torchblame_reports OBJECT ${_reports})
target_include_directories(torchblame_reports SYSTEM PUBLIC "${TORCHBLAME_TORCH_DIR}/include")
target_compile_definitions(torchblame_reports PUBLIC _GLIBCXX_USE_CXX11_ABI=1)
compile_together(_torch_free core anomaly/alarms/recovery.cpp anomaly/base/losses.cpp
  anomaly/base/own_*.cpp  anomaly/base/pending.cpp anomaly/base/process_end.cpp anomaly/base/progress.cpp
  anomaly/base/record_memory.cpp anomaly/base/shared_state.cpp anomaly/ops/op_*.cpp
  anomaly/nonfinite/marks.cpp anomaly/nonfinite/origin.cpp anomaly/nonfinite/provenance.cpp
  anomaly/nonfinite/unscanned.cpp anomaly/stacks/sketch.cpp anomaly/stacks/trace.cpp
  anomaly/tensors/scan.cpp anomaly/tensors/storages.cpp)
list(REMOVE_ITEM _sources ${_torch_free})
add_library(torchblame_core OBJECT ${_torch_free})
target_link_libraries(torchblame_core PUBLIC torchblame_reports Threads::Threads)

# A wheel may hold a folder like this one for each of several builds of torch.
set(TORCHBLAME_BINARY_DIR "torchblame/_binaries/${TORCHBLAME_TORCH_BUILD}")
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../../../torch/lib")
# The build tree has the layout of the package, so that find_package works there too.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python/${TORCHBLAME_BINARY_DIR}")

foreach(_file kernel_abi.h elementwise.cuh kernels.cu scan.cu predicate_prelude.cuh)
  file(READ cuda_assert/kernels/${_file} _${_file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cuda_assert/kernels/${_file})
endforeach()
configure_file(cmake/kernel_sources.cpp.in kernel_sources.cpp @ONLY)
add_library(torchblame SHARED ${_sources} kernel_sources.cpp)
set_target_properties(torchblame torchblame_core torchblame_reports PROPERTIES UNITY_BUILD_MODE GROUP)
target_link_libraries(torchblame PUBLIC torchblame::torch PRIVATE torchblame_core torchblame_reports
  ${CMAKE_DL_LIBS})
target_link_options(torchblame PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" LINKER:-Bsymbolic-functions)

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

set(_package "${PROJECT_BINARY_DIR}/python/torchblame")
if(NOT TORCHBLAME_PORTABLE)
  set(_built_with "${TORCHBLAME_TORCH_DIR}")
endif()
configure_file(cmake/torchblameConfig.cmake.in "${_package}/cmake/torchblameConfig.cmake" @ONLY)
foreach(_file Torch.cmake TorchBuild.cmake probe_torch.py)
  configure_file(cmake/${_file} "${_package}/cmake/${_file}" COPYONLY)
endforeach()
install(TARGETS torchblame LIBRARY DESTINATION "${TORCHBLAME_BINARY_DIR}")
install(DIRECTORY include "${_package}/cmake" DESTINATION torchblame)

if(TORCHBLAME_PYTHON)
  add_subdirectory(bindings)
endif()
if(TORCHBLAME_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
