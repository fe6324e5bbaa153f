# Embeds the device headers, as csrc/codegen/prelude.h declares them.
#   cmake -DHEADERS=<folder> -DOUTPUT=<file.cpp> -P embed.cmake

set(gpu types.cuh intrinsics.cuh)
set(emulator types.cuh emulator_calls.h host_intrinsics.cuh)
set(common narrow_floats.cuh scalars.cuh memory.cuh math.cuh)
set(optional special.cuh random.cuh atomics.cuh reducers.cuh thread_group.cuh group_reduce.cuh
             group_scan.cuh group_sort.cuh list.cuh product.cuh attention.cuh
             hopper_intrinsics.cuh matmul.cuh)
string(REPLACE hopper_ host_hopper_ emulated "${optional}")

# Sets `literal` to the headers as one C++ string, and `digest` to their hash.
function(join_headers)
  set(text "")
  foreach(header ${ARGN})
    file(READ "${HEADERS}/${header}" content)
    string(APPEND text "#line 1 \"${header}\"\n${content}")
  endforeach()
  string(SHA256 hash "${text}")
  set(literal "R\"prelude(${text})prelude\"" PARENT_SCOPE)
  set(digest "\"${hash}\"" PARENT_SCOPE)
endfunction()

set(source "#include \"codegen/prelude.h\"\nnamespace fuser {\n")
join_headers(${emulator} ${common} ${emulated})
string(APPEND source "const Prelude kEmulatorPrelude = {${literal}, ${digest}};\n")
join_headers(${gpu} ${common})
string(APPEND source "const Prelude kGpuPrelude = {${literal}, ")
join_headers(${gpu} ${common} ${optional})
string(APPEND source "${digest}};\nconstexpr DeviceHeader kHeaders[] = {\n")
foreach(header ${optional})
  join_headers(${header})
  string(APPEND source "{\"${header}\", ${literal}},\n")
endforeach()
string(APPEND source "};\nconst std::span<const DeviceHeader> kOptionalHeaders = kHeaders;\n}\n")
file(WRITE "${OUTPUT}" "${source}")
