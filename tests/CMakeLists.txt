find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB_RECURSE _core CONFIGURE_DEPENDS cpp/core/*.cpp)
add_executable(core_tests ${_core} cpp/own_errors.cpp)
target_link_libraries(core_tests PRIVATE torchblame_core torchblame_reports GTest::gtest_main)
add_test(NAME core_tests COMMAND core_tests)

# With line tables, which is all that a report needs.
file(GLOB_RECURSE _with_torch CONFIGURE_DEPENDS cpp/torch/*.cpp released/*_test.cpp)
add_executable(torch_tests ${_with_torch} cpp/own_errors.cpp)
target_compile_options(torch_tests PRIVATE -g1 -O0)
target_link_libraries(torch_tests PRIVATE torchblame GTest::gtest_main)
add_test(NAME torch_tests COMMAND torch_tests)

# Built by its own project in a test. This only tells clang-tidy how to read it.
add_library(consumer_for_lint OBJECT EXCLUDE_FROM_ALL released/consumer/train.cpp)
target_link_libraries(consumer_for_lint PRIVATE torchblame)

# The tests build the stub of CUDA themselves. This too is only for clang-tidy.
file(GLOB _stub CONFIGURE_DEPENDS cuda_stub/native/*.cpp)
add_library(stub_for_lint OBJECT EXCLUDE_FROM_ALL ${_stub})
