cmake_minimum_required(VERSION 3.25)
project(serve LANGUAGES CXX)

find_package(torch_fuser REQUIRED)
add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE torch_fuser::torch_fuser)
