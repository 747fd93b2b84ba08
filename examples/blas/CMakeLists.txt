# gemmgen build --blas d --target cpu -o bundle
# cmake -S bundle -B bundle-build && cmake --build bundle-build
# cmake --install bundle-build --prefix "$PWD/installed"
# cmake -S examples/blas -B build -DCMAKE_PREFIX_PATH="$PWD/installed" && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(examples LANGUAGES C)
find_package(gemmgen REQUIRED)

add_executable(from_mkl from_mkl.c)
target_link_libraries(from_mkl PRIVATE gemmgen::blas)

include(CheckLanguage)
check_language(Fortran)
if(CMAKE_Fortran_COMPILER)
  enable_language(Fortran)
  add_executable(spectral spectral.f90)
  target_link_libraries(spectral PRIVATE gemmgen::blas)
endif()

# This one needs a bundle with an NVIDIA target.
option(ON_CUDA "Build the program that was written for cuBLAS" OFF)
if(ON_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(from_cublas from_cublas.c)
  target_link_libraries(from_cublas PRIVATE gemmgen::blas CUDA::cudart)
endif()
