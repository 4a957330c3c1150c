#include "anomaly/memory/process.h"

#include <unistd.h>

#include <fstream>

namespace torchblame::detail {

ProcessSize process_size() {
  ProcessSize pages;
  std::ifstream("/proc/self/statm") >> pages.mapped >> pages.resident;
  return {pages.mapped * getpagesize(), pages.resident * getpagesize()};
}

}  // namespace torchblame::detail
