# Examples see only what users see: <tessera/...> and libtessera.
tessera_glob(sources examples/*.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE tessera::tessera)
endforeach()
