cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_ARCHITECTURES 80 90)
project(filter LANGUAGES CXX CUDA)
find_package(CUDAToolkit REQUIRED)

add_library(filter SHARED src/filter.cu)
target_include_directories(filter PUBLIC include)
target_link_libraries(filter PUBLIC CUDA::cudart)

enable_testing()
add_executable(test_filter tests/test_filter.cpp)
target_link_libraries(test_filter PRIVATE filter)
add_test(NAME filter COMMAND test_filter)
