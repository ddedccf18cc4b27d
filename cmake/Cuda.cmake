# Decides whether the core gets the CUDA back end, and sets LOWCAST_HAS_CUDA. If the core or the tests
# can use nvcc, it defines the object library lowcast_cuda. If not, LOWCAST_CUDA_MISSING says why.
include(CheckLanguage)

string(TOUPPER "${LOWCAST_CUDA}" cuda_choice)
if(cuda_choice STREQUAL AUTO)
  # Looking for nvcc takes seconds and running it minutes, so neither is done for want of a GPU.
  execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus ERROR_QUIET TIMEOUT 60)
  string(REGEX MATCH "GPU [0-9]" cuda_wanted "${gpus}")
elseif(cuda_choice MATCHES "^(ON|TRUE|YES|1|OFF|FALSE|NO|0)$")
  set(cuda_wanted ${cuda_choice})
else()
  message(FATAL_ERROR "LOWCAST_CUDA must be AUTO, ON or OFF, not '${LOWCAST_CUDA}'")
endif()

set(LOWCAST_CUDA_MISSING "")
if(NOT cuda_choice)
  set(LOWCAST_CUDA_MISSING "LOWCAST_CUDA is OFF")
elseif(cuda_choice STREQUAL AUTO AND CMAKE_CROSSCOMPILING)
  set(LOWCAST_CUDA_MISSING "this build is for another machine")
elseif(NOT cuda_wanted AND NOT LOWCAST_BUILD_TESTS)
  set(LOWCAST_CUDA_MISSING "nvidia-smi lists no GPU")
elseif(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(LOWCAST_CUDA_MISSING "CMake before 3.25.2 cannot ask nvcc for C++20")
else()
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      # The last also as PTX, which the driver compiles for later GPUs.
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    endif()
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_version)
    if(NOT nvcc_version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
      set(LOWCAST_CUDA_MISSING "${CMAKE_CUDA_COMPILER} is not nvcc 12 or later")
    endif()
  else()
    unset(CMAKE_CUDA_COMPILER CACHE) # So that it is looked for again.
    set(LOWCAST_CUDA_MISSING "there is no nvcc on the PATH that works with this C++ compiler")
  endif()
endif()

set(LOWCAST_HAS_CUDA OFF)
if(LOWCAST_CUDA_MISSING)
  if(cuda_wanted AND NOT cuda_choice STREQUAL AUTO)
    message(FATAL_ERROR "LOWCAST_CUDA is ON, but ${LOWCAST_CUDA_MISSING}")
  endif()
  message(STATUS "Building without CUDA: ${LOWCAST_CUDA_MISSING}")
  return()
endif()
if(cuda_wanted)
  set(LOWCAST_HAS_CUDA ON)
endif()

enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

file(GLOB kernel_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/cuda/*.cu")
add_library(
  lowcast_cuda OBJECT EXCLUDE_FROM_ALL ${kernel_sources} "${PROJECT_SOURCE_DIR}/src/cuda/driver.cc"
                                       "${PROJECT_SOURCE_DIR}/src/cuda/runtime.cc")
target_include_directories(lowcast_cuda PRIVATE "${PROJECT_SOURCE_DIR}/include"
                                                "${PROJECT_SOURCE_DIR}/src")
# The static runtime loads the driver at first use, so the core also loads where there is none.
target_link_libraries(lowcast_cuda PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
# On the GPU too, each written step is one IEEE operation. Kernels call constexpr host functions.
set(nvcc_options --fmad=false --ftz=false --prec-div=true --expt-relaxed-constexpr
                 -Xcompiler=-fno-fast-math,-ffp-contract=off,-Wall,-Wextra)
target_compile_options(lowcast_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
set_target_properties(
  lowcast_cuda
  PROPERTIES CUDA_STANDARD 20 CUDA_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON
             CUDA_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
             # clang-tidy sees these files as the tests' stand-in compiles them.
             EXPORT_COMPILE_COMMANDS OFF)
