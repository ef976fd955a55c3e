# Part of ffi/CMakeLists.txt, under QDP_TEST_PROGRAMS. One library stands in for both vendors.
add_library(cuda SHARED fake_driver.cc)
set_target_properties(cuda PROPERTIES SOVERSION 1 CXX_VISIBILITY_PRESET default)
target_link_libraries(cuda PRIVATE Threads::Threads)
file(CREATE_LINK libcuda.so.1 "${CMAKE_CURRENT_BINARY_DIR}/libamdhip64.so.7" SYMBOLIC)

add_executable(stress stress.cc)
target_link_libraries(stress PRIVATE pipeline cuda)
