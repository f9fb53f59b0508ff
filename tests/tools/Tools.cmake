# What the tests of the program and of the GPU bundle need besides test_tools.

add_library(test_broken_library MODULE tools/broken_library/log_softmax.cpp)
target_link_libraries(test_broken_library PRIVATE tessera tessera_internal)
target_compile_options(test_broken_library PRIVATE -O0)
add_dependencies(test_tools tessera_cli test_broken_library)
