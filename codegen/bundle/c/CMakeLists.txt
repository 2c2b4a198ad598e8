# In your project: add_subdirectory(bundle/c), then target_link_libraries(yours npu).
cmake_minimum_required(VERSION 3.10)
project(npu C)
find_package(Threads REQUIRED)

file(GLOB library_sources *.c)
add_library(npu STATIC ${library_sources})
set_target_properties(npu PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
# Fused multiply-adds would move the resize's weights by a bit.
target_compile_options(npu PRIVATE -ffp-contract=off $<$<NOT:$<CONFIG:Debug>>:-O3>)
# The other headers have names that a project may use too, so it sees only this one.
configure_file(npu.h include/npu.h COPYONLY)
target_include_directories(npu INTERFACE ${CMAKE_CURRENT_BINARY_DIR}/include)
target_link_libraries(npu PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    file(GLOB program_sources program/*.c)
    add_executable(run ${program_sources})
    target_link_libraries(run npu)
endif()
