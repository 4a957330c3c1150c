#include "tests/cuda_stub/native/kernels.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <memory>
#include <numeric>
#include <random>
#include <regex>
#include <vector>

#include "cuda_assert/kernels/kernel_abi.h"

namespace cuda_stub {
namespace {

namespace fs = std::filesystem;
namespace abi = torchblame::abi;

struct Trap {};

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string with_entry_points(const std::string& source) {
  std::string text = source;
  const std::regex kernel("__global__ void (\\w+)");
  for (std::sregex_iterator match(source.begin(), source.end(), kernel), end; match != end;
       ++match) {
    text += std::regex_replace(R"(
      extern "C" void NAME_run(const void* args, const unsigned* place) {
        run_thread(torchblame::abi::NAME, args, place);
      })",
                               std::regex("NAME"), (*match)[1].str());
  }
  return text;
}

fs::path build_for_host(const fs::path& source) {
  fs::path library = fs::path(source).replace_extension(".emulated");
  if (fs::exists(library)) return library;
  const std::string draft = library.string() + std::to_string(getpid());
  std::ofstream(draft + ".cpp") << with_entry_points(read_file(source));
  const fs::path emulation = fs::path(__FILE__).replace_filename("emulation.h");
  const std::string command =
      "c++ -std=c++17 -O1 -fno-strict-aliasing -shared -fPIC -fno-gnu-unique -include '" +
      emulation.string() + "' '" + draft + ".cpp' -o '" + draft + "'";
  // NOLINTNEXTLINE(bugprone-command-processor)
  if (std::system(command.c_str()) == 0) fs::rename(draft, library);
  return library;
}

// A scan behind a gate reads nothing in a healthy step.
void count_bytes(const std::string& kernel, const void* args) {
  long bytes = 0;
  if (kernel == "torchblame_scan_few" || kernel == "torchblame_scan_many") {
    const auto& scans = *static_cast<const abi::ManyScanArgs*>(args);
    for (int i = 0; i < scans.count; ++i) {
      const auto whole = static_cast<long>(scans.jobs[i].bytes_and_format >> 8);
      const bool is_in_pieces = scans.target.only_samples && whole > abi::kWholeSampleBytes;
      bytes += is_in_pieces ? abi::kSamplePieces * abi::kSamplePieceBytes : whole;
    }
    setting(scans.target.gate == 0 ? "bytes_read" : "bytes_gated") += bytes;
  } else if (kernel == "torchblame_scan_strided") {
    const auto& scan = *static_cast<const abi::StridedScanArgs*>(args);
    setting(scan.target.gate == 0 ? "bytes_read" : "bytes_gated") +=
        scan.shape.numel * scan.view.width;
  } else {
    const auto& check = *static_cast<const abi::ConditionArgs*>(args);
    setting("bytes_read") += check.shape.numel * check.operands[0].width;
  }
}

void note_reads(const std::string& kernel, const void* args) {
  if (kernel != "torchblame_scan_few" && kernel != "torchblame_scan_many") return;
  const auto& scans = *static_cast<const abi::ManyScanArgs*>(args);
  for (int i = 0; i < scans.count; ++i)
    note_read({scans.jobs[i].data, static_cast<std::size_t>(scans.jobs[i].bytes_and_format >> 8)});
}

template <class... Pointees>
void make_readable(Pointees*&... pointers) {
  ((pointers = static_cast<Pointees*>(readable(pointers))), ...);
}

void make_readable(abi::ScanTarget& target) {
  make_readable(target.seen, target.alarm);
}

void make_readable(abi::StridedScanArgs& args) {
  make_readable(args.target);
  make_readable(args.view.data);
}

template <int Jobs>
void make_readable(abi::ScanArgs<Jobs>& args) {
  make_readable(args.target);
  for (abi::ScanJob& job : args.jobs) make_readable(job.data);
}

template <int Operands, int Scalars>
void make_readable(abi::CheckArgs<Operands, Scalars>& args) {
  make_readable(args.launch.counters);
  for (abi::View& operand : args.operands) make_readable(operand.data);
}

template <class Args>
std::shared_ptr<const void> readable_copy(const void* args) {
  auto copy = std::make_shared<Args>(*static_cast<const Args*>(args));
  make_readable(*copy);
  return copy;
}

// Only pointers are moved, since a number or padding may look like an address on the device.
std::shared_ptr<const void> readable_args(const std::string& kernel, const void* args) {
  if (kernel == "torchblame_scan_few") return readable_copy<abi::FewScanArgs>(args);
  if (kernel == "torchblame_scan_many") return readable_copy<abi::ManyScanArgs>(args);
  if (kernel == "torchblame_scan_strided") return readable_copy<abi::StridedScanArgs>(args);
  if (kernel == "torchblame_predicate") return readable_copy<abi::PredicateArgs>(args);
  return readable_copy<abi::ConditionArgs>(args);
}

}  // namespace

struct Kernel {
  std::string name;
  void (*run)(const void*, const unsigned*);
};

extern "C" void stub_trap() {
  throw Trap();  // NOLINT(bugprone-std-exception-baseclass)
}

void* load_module(const char* cubin) {
  const char* cache = std::getenv("TORCHBLAME_CACHE_DIR");
  if (cache == nullptr || std::strncmp(cubin, "\177ELF", 4) != 0) return nullptr;
  for (fs::path path : fs::directory_iterator(cache)) {
    if (path.extension() != ".cubin") continue;
    const std::string stored = read_file(path);
    const std::string_view image = std::string_view(stored).substr(stored.find("\177ELF"));
    if (std::ranges::mismatch(image, std::string_view(cubin, image.size())).in1 == image.end())
      return dlopen(build_for_host(path.replace_extension(".cu")).c_str(), RTLD_NOW);
  }
  return nullptr;
}

const Kernel* find_kernel(void* module, const std::string& name) {
  void* run = dlsym(module, (name + "_run").c_str());
  return run == nullptr ? nullptr : new Kernel{name, reinterpret_cast<decltype(Kernel::run)>(run)};
}

int launch(const Kernel& kernel, unsigned blocks, unsigned threads, const void* args,
           Stream stream) {
  ++setting("our_launches");
  count_bytes(kernel.name, args);
  if (setting("only_counts") != 0) return sticky_error();
  return enqueue(stream, [&kernel, copy = readable_args(kernel.name, args), blocks, threads] {
    note_reads(kernel.name, copy.get());
    std::vector<unsigned> order(std::size_t{blocks} * threads);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::minstd_rand(blocks));
    try {
      for (const unsigned thread : order)
        kernel.run(copy.get(),
                   std::array{thread % threads, thread / threads, threads, blocks}.data());
    } catch (const Trap&) {
      kill_context(kLaunchFailed);
    }
  });
}

}  // namespace cuda_stub
