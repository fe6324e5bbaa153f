cmake_minimum_required(VERSION 3.25)
project(train LANGUAGES CXX)

find_package(torch_fuser REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE torch_fuser::torch_fuser)
