# A project of its own, which knows only the installed package.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES CXX)

find_package(torchblame REQUIRED)
add_executable(train train.cpp)
target_compile_options(train PRIVATE -g1 -O1)
target_link_libraries(train PRIVATE torchblame::torchblame)
