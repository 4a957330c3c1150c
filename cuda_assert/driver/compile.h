#pragma once

#include <stdexcept>
#include <string>

// Compiles source at run time, through a cache on disk.

namespace torchblame::detail {

/// The source is at fault. The message is the compiler's.
class CompileError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A cubin for an architecture such as 90. It needs no JIT, so it suits any driver.
std::string compile_for_device(const std::string& source, int architecture);

/// The address of `symbol` in a library that the host's C++ compiler has made of `source`.
void* compile_for_host(const std::string& source, const char* symbol);

}  // namespace torchblame::detail
