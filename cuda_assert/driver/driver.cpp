#include "cuda_assert/driver/driver.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>
#include <vector>

namespace torchblame::detail {
namespace {

void* open_first(const std::vector<std::string>& candidates, std::string_view what) {
  for (const std::string& candidate : candidates) {
    if (void* library = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  throw GpuFault(fmt::format("{} ({}) was not found", what, candidates.front()));
}

template <class Function>
void resolve(Function*& function, void* library, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) throw GpuFault(fmt::format("this CUDA has no {}", name));
}

std::filesystem::path folder_of(void* function) {
  Dl_info library{};
  return dladdr(function, &library) == 0 ? std::filesystem::path()
                                         : std::filesystem::path(library.dli_fname).parent_path();
}

// The NVRTC of torch's own CUDA version: the one that is loaded, or that pip put beside torch.
std::vector<std::string> nvrtc_candidates() {
  const long major = at::detail::getCUDAHooks().versionCUDART() / 1000;
  const std::string name = fmt::format("libnvrtc.so.{}", major);
  const auto packages =
      folder_of(reinterpret_cast<void*>(&at::detail::getCUDAHooks)) / "../../nvidia";
  return {name, packages / fmt::format("cu{}", major) / "lib" / name,
          packages / "cuda_nvrtc/lib" / name};
}

}  // namespace

#define TORCHBLAME_RESOLVE(name, ...) resolve(functions.name, library, #name);

const Driver& driver() {
  static const Driver loaded = [] {
    void* library = open_first({"libcuda.so.1"}, "the CUDA driver");
    Driver functions;
    TORCHBLAME_DRIVER_FUNCTIONS(TORCHBLAME_RESOLVE)
    return functions;
  }();
  return loaded;
}

const Nvrtc& nvrtc() {
  static const Nvrtc loaded = [] {
    void* library = open_first(nvrtc_candidates(), "NVRTC");
    Nvrtc functions;
    TORCHBLAME_NVRTC_FUNCTIONS(TORCHBLAME_RESOLVE)
    // NVRTC opens its other half by name, and does not look beside itself.
    int major = 0;
    int minor = 0;
    functions.nvrtcVersion(&major, &minor);
    const auto folder = folder_of(reinterpret_cast<void*>(functions.nvrtcVersion));
    dlopen((folder / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor)).c_str(), RTLD_NOW);
    return functions;
  }();
  return loaded;
}

void expect_success(int result, const char* call) {
  if (result == 0) return;
  const char* name = nullptr;
  driver().cuGetErrorName(result, &name);
  throw GpuFault(fmt::format("{} gave {}", call, name != nullptr ? name : std::to_string(result)),
                 result);
}

}  // namespace torchblame::detail
