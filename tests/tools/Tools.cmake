# What the tests of the program and of the GPU bundle need besides test_tools.

add_library(test_broken_library MODULE tools/broken_library/log_softmax.cpp)
target_link_libraries(test_broken_library PRIVATE tessera tessera_internal)
target_compile_options(test_broken_library PRIVATE -O0)
target_link_libraries(test_tools PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(test_tools tessera_cli test_broken_library gan contrastive)

find_program(PYTHON_PROGRAM python3)
if(PYTHON_PROGRAM)
  add_test(NAME tools.bundle COMMAND ${PYTHON_PROGRAM} -B -m unittest discover ${CMAKE_CURRENT_LIST_DIR}/bundle)
  set_tests_properties(tools.bundle PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/tools/bundle)
endif()
if(PYTHON_PROGRAM AND TARGET tessera_cuda)
  add_test(NAME tools.bundle_rehearsal CONFIGURATIONS Slow
           COMMAND ${CMAKE_CURRENT_LIST_DIR}/bundle/rehearse.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(tools.bundle_rehearsal PROPERTIES LABELS slow SKIP_RETURN_CODE 77)
endif()
