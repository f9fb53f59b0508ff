# Finds the headers of cudnn-frontend and defines CUDNNFrontend::headers and CUDNNFrontend_VERSION.

find_path(CUDNNFrontend_INCLUDE_DIR cudnn_frontend.h HINTS ${PROJECT_SOURCE_DIR}/build/deps/include)
mark_as_advanced(CUDNNFrontend_INCLUDE_DIR)

if(CUDNNFrontend_INCLUDE_DIR)
  file(STRINGS ${CUDNNFrontend_INCLUDE_DIR}/cudnn_frontend_version.h CUDNNFrontend_VERSION
       REGEX "^#define CUDNN_FRONTEND_(MAJOR|MINOR|PATCH)_VERSION ")
  list(TRANSFORM CUDNNFrontend_VERSION REPLACE "[^0-9]" "")
  list(JOIN CUDNNFrontend_VERSION . CUDNNFrontend_VERSION)
  # It loads the CUDA runtime by name, and a copy knows only some of the names.
  file(STRINGS ${CUDNNFrontend_INCLUDE_DIR}/cudnn_frontend_shim.h CUDNNFrontend_LOADS_THIS_CUDA
       REGEX "libcudart\\.so\\.${CUDAToolkit_VERSION_MAJOR}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CUDNNFrontend REQUIRED_VARS CUDNNFrontend_INCLUDE_DIR CUDNNFrontend_LOADS_THIS_CUDA
                                  VERSION_VAR CUDNNFrontend_VERSION)

if(CUDNNFrontend_FOUND AND NOT TARGET CUDNNFrontend::headers)
  add_library(CUDNNFrontend::headers INTERFACE IMPORTED)
  set_target_properties(CUDNNFrontend::headers PROPERTIES INTERFACE_INCLUDE_DIRECTORIES ${CUDNNFrontend_INCLUDE_DIR})
endif()
