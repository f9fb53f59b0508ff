# Runs PROGRAM, which prints one number, and checks that the number is under LIMIT.

execute_process(COMMAND ${PROGRAM} OUTPUT_VARIABLE loss OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
if(NOT loss MATCHES "^[0-9.]+(e[-+][0-9]+)?$" OR NOT loss LESS LIMIT)
  message(FATAL_ERROR "${PROGRAM} printed '${loss}'; expected a loss under ${LIMIT}")
endif()
message(STATUS "loss ${loss}")
