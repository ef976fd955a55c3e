# The CPU engine, without its handlers. It needs nothing of XLA.
add_library(circuits STATIC evolve.cc gradients.cc instruction_sets.cc paulis.cc plan.cc
                            schedule.cc tasks.cc visitor.cc)
target_include_directories(circuits INTERFACE .)
target_link_libraries(circuits PUBLIC Threads::Threads)

# The inner loops, once for each instruction set. The library chooses one as it loads.
function(add_kernels symbol name)
  add_library(kernels_${name} OBJECT kernels.cc)
  target_compile_definitions(kernels_${name} PRIVATE QDP_SYMBOL=${symbol} QDP_NAME="${name}")
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=fast $<$<CONFIG:Release>:-O2> ${ARGN})
  target_sources(circuits PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(circuits PRIVATE QDP_HAS_AVX)
  add_kernels(kAvx512 avx512 -mavx512f -mavx512dq -mavx2 -mfma)
  add_kernels(kAvx2 avx2 -mavx2 -mfma)
  add_kernels(kBaseline sse2)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(kBaseline neon)
else()
  add_kernels(kBaseline generic)
endif()
