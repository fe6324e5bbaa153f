# libtorch_fuser.so, which needs PyTorch but not Python, and the Python module on top of it.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# find_package(Torch) would demand a CUDA toolkit, and we use only the headers and CPU libraries.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c [[
import importlib.util, runpy
folder = importlib.util.find_spec("torch").submodule_search_locations[0]
print(folder, runpy.run_path(folder + "/version.py")["__version__"], sep=";", end="")
]]
  OUTPUT_VARIABLE torch_found RESULT_VARIABLE torch_missing ERROR_QUIET)
if(torch_missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch. Install it first, then build with "
                      "`pip install --no-build-isolation`, or run `make setup`.")
endif()
list(GET torch_found 0 torch_dir)
list(GET torch_found 1 torch_version)

# Casts at the ends of float8's ranges differ between PyTorch's releases, so ask its headers.
try_run(float8_probe_status float8_probe_built SOURCES ${PROJECT_SOURCE_DIR}/cmake/float8_casts.cpp
        CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${torch_dir}/include NO_CACHE
        COMPILE_OUTPUT_VARIABLE float8_probe_log RUN_OUTPUT_STDOUT_VARIABLE float8_casts)
if(NOT float8_probe_built)
  message(FATAL_ERROR "PyTorch's float8 headers do not compile:\n${float8_probe_log}")
endif()
set_source_files_properties(csrc/ir/type.cpp PROPERTIES COMPILE_DEFINITIONS "${float8_casts}")

add_library(pytorch INTERFACE)
target_include_directories(pytorch SYSTEM INTERFACE
  ${torch_dir}/include ${torch_dir}/include/torch/csrc/api/include)
target_link_directories(pytorch INTERFACE ${torch_dir}/lib)
target_link_libraries(pytorch INTERFACE c10 torch_cpu)

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS csrc/torch/*.cpp)
add_library(torch_fuser SHARED ${torch_sources} cmake/built_for.cpp)
target_include_directories(torch_fuser PUBLIC csrc torch_fuser/include)
target_link_libraries(torch_fuser PUBLIC pytorch PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,fuser_core>)
set_source_files_properties(cmake/built_for.cpp PROPERTIES
  COMPILE_DEFINITIONS FUSER_TORCH_VERSION="${torch_version}")

file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${python_sources})
target_link_libraries(_C PRIVATE torch_fuser torch_python)
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden)

# No absolute paths: the pair works wherever it is copied, once PyTorch has been loaded.
set_target_properties(torch_fuser _C PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${FUSER_PACKAGE_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
