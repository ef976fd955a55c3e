# Part of ffi/CMakeLists.txt, under QDP_TEST_PROGRAMS.
add_executable(runner runner.cc)
target_link_libraries(runner PRIVATE circuits)
