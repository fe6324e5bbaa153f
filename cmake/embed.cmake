# Joins the device headers into the two preludes that csrc/codegen/prelude.h declares.
#   cmake -DHEADERS=<folder> -DOUTPUT=<file.cpp> -P embed.cmake

set(shared scalars.cuh memory.cuh random.cuh math.cuh reducers.cuh all_reduce.cuh)

function(embed name)
  set(text "")
  foreach(header ${ARGN})
    file(READ "${HEADERS}/${header}" content)
    string(APPEND text "#line 1 \"${header}\"\n${content}")
  endforeach()
  string(SHA256 digest "${text}")
  string(APPEND source "const Prelude ${name} = {R\"prelude(${text})prelude\", \"${digest}\"};\n")
  set(source "${source}" PARENT_SCOPE)
endfunction()

set(source "#include \"codegen/prelude.h\"\nnamespace fuser {\n")
embed(kGpuPrelude types.cuh intrinsics.cuh ${shared})
embed(kEmulatorPrelude types.cuh emulator_calls.h host_intrinsics.cuh ${shared})
file(WRITE "${OUTPUT}" "${source}}\n")
