#pragma once

#include <stdexcept>

namespace nybble {

/// An argument that an operator cannot take. Thrown before anything is written.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A CUDA call failed, or no back end of this build runs on the device.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace nybble
