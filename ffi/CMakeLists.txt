cmake_minimum_required(VERSION 3.18...3.31)
project(qdp_ffi LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR NOT UNIX)
  message(WARNING "The handlers need a C++17 compiler on Linux or macOS, and are left out. "
                  "Circuits on a CPU and uploads to a GPU will be several times slower.")
  install(CODE "") # The installer expects something to run.
  return()
endif()
enable_language(CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12 may move values through an MMX register and not release it. The thread's next x87
  # instructions, such as those of OpenBLAS, then give NaN.
  add_compile_options(-mno-mmx)
endif()

find_package(Threads REQUIRED)
add_subdirectory(circuits)
add_subdirectory(upload)

# The headers come from jaxlib. The library runs on that version and on later ones.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib, jaxlib.version as v; print(jaxlib.__path__[0], v.__version__, sep=';')"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import jaxlib. Set Python_EXECUTABLE.")
endif()
list(GET jaxlib 0 jaxlib_folder)
list(GET jaxlib 1 jaxlib_version)

add_library(qdp_ffi MODULE circuits/handlers.cc upload/handlers.cc upload/python_api.cc)
set_target_properties(qdp_ffi PROPERTIES SUFFIX .so)
target_compile_definitions(qdp_ffi PRIVATE QDP_JAXLIB_VERSION="${jaxlib_version}")
target_include_directories(qdp_ffi SYSTEM PRIVATE "${jaxlib_folder}/include")
target_link_libraries(qdp_ffi PRIVATE circuits pipeline)
install(TARGETS qdp_ffi LIBRARY DESTINATION qdp_jax/_core)

option(QDP_TEST_PROGRAMS "Build the programs that run the handlers' code without XLA" OFF)
if(QDP_TEST_PROGRAMS)
  add_subdirectory(../tests/circuits/native runner)
  add_subdirectory(../tests/upload/native stress)
endif()
