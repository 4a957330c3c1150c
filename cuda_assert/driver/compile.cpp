#include "cuda_assert/driver/compile.h"

#include <c10/util/hash.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <memory>
#include <sstream>
#include <system_error>
#include <vector>

#include "cuda_assert/driver/driver.h"

namespace torchblame::detail {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

bool write_file(const fs::path& path, const std::string& content) {
  return static_cast<bool>((std::ofstream(path, std::ios::binary) << content).flush());
}

// Code is loaded from the cache, so a folder that someone else could write to is not used.
std::optional<fs::path> cache_folder() {
  fs::path folder = variable("TORCHBLAME_CACHE_DIR");
  if (folder.empty()) {
    const std::string base = variable("XDG_CACHE_HOME");
    if (base.empty() && variable("HOME").empty()) return std::nullopt;
    folder = (base.empty() ? fs::path(variable("HOME")) / ".cache" : fs::path(base)) / "torchblame";
  }
  std::error_code ignored;
  folder = fs::absolute(folder, ignored);
  fs::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  const bool is_private = stat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
                          status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  return is_private && access(folder.c_str(), W_OK) == 0 ? std::optional(folder) : std::nullopt;
}

// One file of the cache. It is built in a folder of its own and then renamed, so that ranks may
// race for it. Without a cache it is built all the same, and not kept.
class CacheEntry {
 public:
  CacheEntry(const std::string& key, std::string_view extension) : cache_(cache_folder()) {
    name_ = c10::sha1(key).str().append(extension);
  }
  ~CacheEntry() {
    std::error_code ignored;
    if (!workshop_.empty()) fs::remove_all(workshop_, ignored);
  }
  CacheEntry(const CacheEntry&) = delete;
  CacheEntry& operator=(const CacheEntry&) = delete;

  fs::path cached() const { return cache_ ? *cache_ / name_ : fs::path(); }

  fs::path draft() {
    if (workshop_.empty()) {
      std::string pattern = (cache_ ? *cache_ : fs::temp_directory_path()) / "torchblame-XXXXXX";
      if (mkdtemp(pattern.data()) == nullptr) {
        throw std::system_error(errno, std::generic_category(), "cannot make " + pattern);
      }
      workshop_ = pattern;
    }
    return workshop_ / name_;
  }

  fs::path commit() {
    fs::permissions(draft(), fs::perms::owner_all);
    if (!cache_) return draft();
    fs::rename(draft(), cached());
    return cached();
  }

 private:
  std::optional<fs::path> cache_;
  std::string name_;
  fs::path workshop_;
};

// This NVRTC may not know the card yet. Only code for the first of a major number runs on all its
// cards.
int nearest_architecture(int wanted) {
  int count = 0;
  nvrtc().nvrtcGetNumSupportedArchs(&count);
  std::vector<int> known(static_cast<std::size_t>(count));
  nvrtc().nvrtcGetSupportedArchs(known.data());
  std::erase_if(known, [&](int each) { return each / 10 != wanted / 10 || each > wanted; });
  return known.empty() || std::ranges::max(known) == wanted ? wanted : std::ranges::min(known);
}

// NVRTC's first compilation swaps some handlers, and puts them back with the wrong flags. Ctrl-C
// would then no longer interrupt a read.
class KeptSignalActions {
 public:
  KeptSignalActions() {
    for (int signal = 1; signal < NSIG; ++signal) sigaction(signal, nullptr, &before_.at(signal));
  }

  ~KeptSignalActions() {
    for (int signal = 1; signal < NSIG; ++signal) {
      const struct sigaction& before = before_[signal];
      struct sigaction now = {};
      if (sigaction(signal, nullptr, &now) == 0 && now.sa_handler == before.sa_handler &&
          now.sa_flags != before.sa_flags)
        sigaction(signal, &before, nullptr);
    }
  }

  KeptSignalActions(const KeptSignalActions&) = delete;
  KeptSignalActions& operator=(const KeptSignalActions&) = delete;

 private:
  std::array<struct sigaction, NSIG> before_{};
};

std::string run_nvrtc(const std::string& source, int architecture) {
  const Nvrtc& api = nvrtc();
  const KeptSignalActions kept;
  _nvrtcProgram* program = nullptr;
  if (api.nvrtcCreateProgram(&program, source.c_str(), "torchblame.cu", 0, nullptr, nullptr) != 0) {
    throw GpuFault("NVRTC could not make a program");
  }
  const std::unique_ptr<_nvrtcProgram*, int (*)(_nvrtcProgram**)> owner(&program,
                                                                        api.nvrtcDestroyProgram);
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  // Without fused multiply-adds, a predicate rounds as it does on the host.
  const std::array options{target.c_str(), "--std=c++17", "-default-device", "--fmad=false"};
  const int result = api.nvrtcCompileProgram(program, options.size(), options.data());
  std::size_t size = 0;
  if (result != 0) {
    api.nvrtcGetProgramLogSize(program, &size);
    std::string log(size, '\0');
    api.nvrtcGetProgramLog(program, log.data());
    std::erase(log, '\0');
    if (result == kCompilationError) throw CompileError(log);
    throw GpuFault("NVRTC failed: " + log);
  }
  api.nvrtcGetCUBINSize(program, &size);
  std::string cubin(size, '\0');
  if (size == 0 || api.nvrtcGetCUBIN(program, cubin.data()) != 0)
    throw GpuFault("NVRTC made no cubin");
  return cubin;
}

void run_compiler(std::vector<std::string> command, const fs::path& log) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT,
                                   S_IRWXU);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(
        error, std::generic_category(),
        fmt::format("a predicate needs a C++ compiler; install one or set CXX. Cannot run {}",
                    command[0]));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
}

}  // namespace

std::string compile_for_device(const std::string& source, int architecture) {
  int major = 0;
  int minor = 0;
  nvrtc().nvrtcVersion(&major, &minor);
  CacheEntry entry(fmt::format("{}.{} {} {}", major, minor, architecture, source), ".cubin");
  // The driver takes a cubin without its length, so one that is cut short must not reach it.
  constexpr std::size_t kDigestLength = 40;
  if (const std::string stored = read_file(entry.cached()); stored.size() > kDigestLength) {
    std::string cubin = stored.substr(kDigestLength);
    if (stored.starts_with(c10::sha1(cubin).str())) return cubin;
  }
  std::string cubin = run_nvrtc(source, nearest_architecture(architecture));
  try {
    if (!entry.cached().empty() && write_file(entry.draft(), c10::sha1(cubin).str() + cubin)) {
      // A cubin does not say what it was made from.
      write_file(entry.cached().replace_extension(".cu"), source);
      entry.commit();
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a full disk only costs time
  }
  return cubin;
}

void* compile_for_host(const std::string& source, const char* symbol) {
  utsname system{};
  uname(&system);
  CacheEntry entry(fmt::format("{} {}", static_cast<const char*>(system.machine), source), ".so");
  void* library = entry.cached().empty() ? nullptr : dlopen(entry.cached().c_str(), RTLD_NOW);
  if (library == nullptr) {
    const fs::path file = entry.draft().replace_filename("check.cpp");
    const fs::path log = entry.draft().replace_filename("log");
    if (!write_file(file, source)) throw std::runtime_error("cannot write " + file.string());
    std::istringstream compiler(variable("CXX"));
    std::vector<std::string> command{std::istream_iterator<std::string>(compiler), {}};
    if (command.empty()) command = {"c++"};
    command.insert(command.end(),
                   {"-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC",
                    "-Werror=return-type", "-DTORCHBLAME_ON_HOST", file, "-o", entry.draft()});
    run_compiler(std::move(command), log);
    if (!fs::exists(entry.draft())) throw CompileError(read_file(log));
    library = dlopen(entry.commit().c_str(), RTLD_NOW);
  }
  void* function = library == nullptr ? nullptr : dlsym(library, symbol);
  if (function == nullptr) throw CompileError(dlerror());
  return function;
}

}  // namespace torchblame::detail
