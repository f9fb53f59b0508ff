# The CPU kernels, which are part of libtessera but have their own compiler flags.

find_package(Eigen3 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED COMPONENTS CXX)

tessera_glob(sources core/cpu/*.cpp)
add_library(tessera_cpu OBJECT ${sources})
target_link_libraries(tessera_cpu PRIVATE tessera_internal Eigen3::Eigen OpenMP::OpenMP_CXX)
target_compile_options(tessera_cpu PRIVATE -march=${TESSERA_CPU_ARCH} -fno-math-errno -fno-trapping-math -fwrapv
                                           $<$<CONFIG:Release>:-O3>)
target_link_libraries(tessera PRIVATE tessera_cpu OpenMP::OpenMP_CXX)
