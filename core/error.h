#pragma once

#include <stdexcept>

namespace tessera {

/// Base of everything Tessera throws. The message names the operation, the values and, where there is one, the fix.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file, flag or setting that came from outside the program is missing or malformed.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A device has no room for an allocation. Existing tensors are unharmed, so a caller may free some and retry.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace tessera
