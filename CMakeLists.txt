cmake_minimum_required(VERSION 3.27)
set(CMAKE_OSX_DEPLOYMENT_TARGET
    14.0
    CACHE STRING "The oldest macOS that MLX supports")
project(mlx_indexing LANGUAGES CXX)

set(MI_X86_LEVELS
    native
    CACHE STRING "On x86-64: 'all', or 'native' for the vector levels that suit this CPU")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(
  Python 3.11
  COMPONENTS Interpreter Development.Module
  REQUIRED)

# Asked afresh each time: an isolated build finds it in a new temporary folder.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# setup.py names the folder. find_package(MLX) would demand the CUDA toolkit and cuDNN beside MLX's
# CUDA build, though only the headers and the library are needed.
include("${MI_MLX_FOLDER}/share/cmake/MLX/MLXTargets.cmake")
if(EXISTS "${MI_MLX_FOLDER}/include/metal_cpp")
  target_compile_definitions(mlx INTERFACE _METAL_)
endif()

include_directories(csrc)
# MLX's classes have debug-only members, so NDEBUG must match its release build.
add_compile_definitions(NDEBUG)
# Without contraction, vector and scalar code round alike. Kernels view one buffer as several types.
add_compile_options(-Wall -Wno-psabi -ffp-contract=off -fno-strict-aliasing -fno-trapping-math)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/cpu/*.cpp csrc/gpu/*.cpp csrc/primitives/*.cpp
     csrc/testing/*.cpp)
# Symbols stay, so that profiles and crash reports name the kernel.
nanobind_add_module(_ext NB_STATIC NOMINSIZE NOSTRIP NB_DOMAIN mlx ${sources})
find_package(Threads REQUIRED)
target_link_libraries(_ext PRIVATE mlx Threads::Threads)
# Parsing MLX's headers would otherwise be half of the work on each of these files.
target_precompile_headers(_ext PRIVATE <mlx/ops.h> <mlx/primitives.h> <sstream>)
set_source_files_properties(csrc/cpu/levels.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_target_properties(
  _ext PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                  INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../mlx/lib")

# Levels are linked from the lowest up. Where several hold the same inline function of the standard
# library, the linker keeps the first, which every CPU that calls it can run.
file(GLOB kernels CONFIGURE_DEPENDS csrc/cpu/kernels/*.cpp)
function(add_level name)
  add_library(${name} OBJECT ${kernels})
  target_compile_definitions(${name} PRIVATE MI_LEVEL=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_ext PRIVATE ${name})
endfunction()

set(levels baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                   -mprefer-vector-width=512)
  if(MI_X86_LEVELS STREQUAL "all")
    set(levels baseline avx2 avx512)
  elseif(MI_X86_LEVELS STREQUAL "native")
    # Each level takes about a third of the build. AVX2 stays beside AVX-512, because a container
    # that is built on the one often runs on the other.
    execute_process(
      COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null
      OUTPUT_VARIABLE macros COMMAND_ERROR_IS_FATAL ANY)
    if(macros MATCHES "__AVX512VL__")
      set(levels avx2 avx512)
    elseif(macros MATCHES "__AVX2__")
      set(levels avx2)
    endif()
  else()
    message(FATAL_ERROR "MI_X86_LEVELS must be 'all' or 'native', but is '${MI_X86_LEVELS}'")
  endif()
endif()
foreach(level IN LISTS levels)
  add_level(${level} ${${level}_flags})
  string(TOUPPER ${level} name)
  set_property(SOURCE csrc/cpu/levels.cpp APPEND PROPERTY COMPILE_DEFINITIONS MI_HAS_${name})
endforeach()

if(APPLE)
  # MLX names these by their paths inside Xcode.app, which the Command Line Tools lack.
  set_target_properties(
    mlx PROPERTIES INTERFACE_LINK_LIBRARIES
                   "-framework Metal;-framework Foundation;-framework QuartzCore")
endif()
