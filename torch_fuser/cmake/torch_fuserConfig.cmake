# find_package(torch_fuser) defines torch_fuser::torch_fuser, which brings PyTorch's headers and
# libraries with it and needs no CUDA toolkit.
#
#   cmake -DCMAKE_PREFIX_PATH="$(python -c 'import torch_fuser; print(torch_fuser.cmake_prefix_path)')"
#
# PyTorch is looked for beside this package, and in the other folders of CMAKE_PREFIX_PATH.

if(TARGET torch_fuser::torch_fuser)
  return()
endif()

get_filename_component(torch_fuser_PACKAGE_DIR "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
find_library(torch_fuser_TORCH_CPU torch_cpu HINTS "${torch_fuser_PACKAGE_DIR}/../torch/lib")
if(NOT torch_fuser_TORCH_CPU)
  set(torch_fuser_FOUND FALSE)
  set(torch_fuser_NOT_FOUND_MESSAGE
      "libtorch_cpu.so was not found. Add PyTorch's folder to CMAKE_PREFIX_PATH.")
  return()
endif()
get_filename_component(torch_fuser_TORCH_LIB "${torch_fuser_TORCH_CPU}" DIRECTORY)
get_filename_component(torch_fuser_TORCH_DIR "${torch_fuser_TORCH_LIB}" DIRECTORY)

# libtorch.so loads PyTorch's CUDA libraries where there are any. libstdc++ must come before it,
# because it exports copies of parts of std::filesystem, and its remove_all crashes.
add_library(torch_fuser::torch_fuser INTERFACE IMPORTED)
set_target_properties(torch_fuser::torch_fuser PROPERTIES
  INTERFACE_COMPILE_FEATURES cxx_std_20
  INTERFACE_INCLUDE_DIRECTORIES
    "${torch_fuser_PACKAGE_DIR}/include;${torch_fuser_TORCH_DIR}/include;${torch_fuser_TORCH_DIR}/include/torch/csrc/api/include"
  INTERFACE_LINK_LIBRARIES
    "-Wl,--push-state,--no-as-needed;stdc++;${torch_fuser_PACKAGE_DIR}/libtorch_fuser.so;${torch_fuser_TORCH_LIB}/libtorch.so;${torch_fuser_TORCH_CPU};${torch_fuser_TORCH_LIB}/libc10.so;-Wl,--pop-state")
