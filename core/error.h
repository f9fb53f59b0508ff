#pragma once

#include <stdexcept>

namespace tessera {

/// The base class of Tessera's exceptions. The message names the operation, the values and, if there is one, the fix.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Thrown when a file, flag or setting from outside the program is missing or malformed.
class InputError : public Error {
 public:
  using Error::Error;
};

/// Thrown when a device is out of memory. Existing tensors stay valid, so the caller may free some and retry.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace tessera
