# `make docs`: the API reference, from the installed headers. Install.cmake lists those in `headers`.

find_package(Doxygen QUIET)
if(NOT DOXYGEN_FOUND)
  return()
endif()

set(DOXYGEN_PROJECT_NAME Tessera)
set(DOXYGEN_HTML_OUTPUT reference)
set(DOXYGEN_STRIP_FROM_INC_PATH ${PROJECT_BINARY_DIR}/include)
set(DOXYGEN_STRIP_FROM_PATH ${PROJECT_BINARY_DIR}/include)
# A signature is listed whether or not it has a comment.
set(DOXYGEN_EXTRACT_ALL YES)
# Containers inherit their methods from a class in detail, so that namespace cannot be left out.
set(DOXYGEN_INLINE_INHERITED_MEMB YES)
set(DOXYGEN_JAVADOC_AUTOBRIEF YES)
set(DOXYGEN_SORT_MEMBER_DOCS NO)
set(DOXYGEN_GENERATE_TREEVIEW YES)
set(DOXYGEN_HAVE_DOT NO)
set(DOXYGEN_QUIET YES)
set(DOXYGEN_USE_MDFILE_AS_MAINPAGE ${CMAKE_CURRENT_LIST_DIR}/reference.md)

list(TRANSFORM headers PREPEND ${PROJECT_BINARY_DIR}/include/tessera/ OUTPUT_VARIABLE sources)
doxygen_add_docs(tessera_reference ${sources} ${DOXYGEN_USE_MDFILE_AS_MAINPAGE}
                 COMMENT "Writing ${PROJECT_BINARY_DIR}/reference/index.html")
