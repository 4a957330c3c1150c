// A stand-in for NVRTC. Its "cubin" is the path of a library that the host's compiler has built.

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <regex>
#include <string>

namespace {

struct Program {
  std::string source;
  std::string log;
  std::string cubin;
};

std::string with_entry_points(const std::string& source) {
  std::string text = source;
  const std::regex kernel("__global__ void (\\w+)");
  for (std::sregex_iterator match(source.begin(), source.end(), kernel), end; match != end;
       ++match) {
    text += std::regex_replace(R"(
      extern "C" const unsigned long NAME_size = size_of_args(torchblame::abi::NAME);
      extern "C" void NAME_run(const void* args, const unsigned* place) {
        run_thread(torchblame::abi::NAME, args, place);
      })",
                               std::regex("NAME"), (*match)[1].str());
  }
  return text;
}

int copy_out(const std::string& text, char* into) {
  std::memcpy(into, text.c_str(), text.size() + 1);
  return 0;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return 0;
}

int nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char* const*,
                       const char* const*) {
  *program = new Program{with_entry_points(source), {}, {}};
  return 0;
}

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(Program* program, int, const char* const*) {
  const std::string stem =
      FAKE_CUDA_BINARY_DIR "/kernel-" + std::to_string(std::hash<std::string>()(program->source));
  const std::string draft = stem + "-" + std::to_string(getpid());
  program->cubin = stem + ".so";
  if (std::filesystem::exists(program->cubin)) return 0;
  std::ofstream(draft + ".cpp") << program->source;
  const std::string command =
      "c++ -std=c++17 -O1 -shared -fPIC -fno-gnu-unique -include '" FAKE_CUDA_SOURCE_DIR
      "/emulation.h' '" +
      draft + ".cpp' -o '" + draft + "' 2>'" + draft + ".log'";
  const bool failed = std::system(command.c_str()) != 0;  // NOLINT(bugprone-command-processor)
  std::ifstream log(draft + ".log");
  program->log.assign(std::istreambuf_iterator<char>(log), {});
  std::filesystem::remove(draft + ".cpp");
  std::filesystem::remove(draft + ".log");
  if (!failed) std::filesystem::rename(draft, program->cubin);
  return failed ? 6 : 0;
}

int nvrtcGetProgramLogSize(Program* program, std::size_t* size) {
  *size = program->log.size() + 1;
  return 0;
}

int nvrtcGetProgramLog(Program* program, char* log) {
  return copy_out(program->log, log);
}

int nvrtcGetCUBINSize(Program* program, std::size_t* size) {
  *size = program->cubin.size() + 1;
  return 0;
}

int nvrtcGetCUBIN(Program* program, char* cubin) {
  return copy_out(program->cubin, cubin);
}
}
