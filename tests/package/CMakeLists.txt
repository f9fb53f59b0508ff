# A user's project. With TESSERA_GIT it builds Tessera from that repository, and otherwise it finds an installed one.
cmake_minimum_required(VERSION 3.25)
project(first_model CXX)

if(TESSERA_GIT)
  include(FetchContent)
  FetchContent_Declare(tessera GIT_REPOSITORY ${TESSERA_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(tessera)
else()
  find_package(tessera 0.1 REQUIRED)
endif()

add_executable(first_model first_model.cpp)
target_link_libraries(first_model PRIVATE tessera::tessera)
