#include "bindings/cpython/code_owner.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "anomaly/base/shared_state.h"

namespace torchblame::python {
namespace {

using Path = std::u32string_view;

struct KnownFolders {
  std::u32string torch;
  std::u32string ours;
  std::u32string standard_library;
  std::u32string scripts;
};

// CPython's own conversions need the GIL, and a process that is dying cannot allocate.
class Characters {
 public:
  explicit Characters(PyObject* text)
      : size_(text == nullptr ? 0 : std::min<std::size_t>(PyUnicode_GET_LENGTH(text), kMaxSize)) {
    for (std::size_t i = 0; i < size_; ++i)
      letters_[i] = PyUnicode_READ_CHAR(text, static_cast<Py_ssize_t>(i));
  }
  Path view() const { return {letters_.data(), size_}; }

 private:
  static constexpr std::size_t kMaxSize = 1024;
  std::size_t size_;
  std::array<char32_t, kMaxSize> letters_;
};

std::u32string copy_of(py::handle text) {
  return std::u32string(Characters(text.ptr()).view());
}

// Inductor names a file by its hash, in a folder that is named by two letters of that.
bool is_inductors(Path file) {
  constexpr std::size_t kLength = Path(U"/ab/c.py").size() + 51;
  if (file.size() < kLength || !file.ends_with(U".py")) return false;
  const Path end = file.substr(file.size() - kLength);
  const auto is_base32 = [](char32_t c) {
    return (c >= 'a' && c <= 'z') || (c >= '2' && c <= '7');
  };
  return end[0] == '/' && end.substr(3, 2) == U"/c" && end.substr(1, 2) == end.substr(5, 2) &&
         std::ranges::all_of(end.substr(5, 51), is_base32);
}

bool is_generated(Path file, Path caller, Path torch) {
  if (!file.starts_with('<')) return is_inductors(file);
  if (file.starts_with(U"<frozen ") || file.starts_with(U"<eval_with_key") ||
      caller.starts_with(U"<eval_with_key"))
    return true;
  const auto has_called = [&](Path part) { return caller.substr(torch.size()).starts_with(part); };
  return caller.starts_with(torch) &&
         std::ranges::any_of(std::array<Path, 4>{U"_functorch", U"_inductor", U"fx", U"export"},
                             has_called);
}

}  // namespace

void set_known_folders(py::handle torch, py::handle ours, py::handle standard_library,
                       py::handle scripts) {
  detail::immortal<KnownFolders>() = {copy_of(torch), copy_of(ours), copy_of(standard_library),
                                      copy_of(scripts)};
}

detail::Owner owner_of(PyObject* file, PyObject* caller, PyObject* function) {
  using detail::Owner;
  const auto& folders = detail::immortal<KnownFolders>();
  const Characters characters(file);
  const Path path = characters.view();
  if (path.starts_with(folders.torch) || path.starts_with(folders.ours) ||
      is_generated(path, Characters(caller).view(), folders.torch))
    return Owner::Framework;
  if (path.find(U"/site-packages/") != Path::npos || path.find(U"/dist-packages/") != Path::npos ||
      path.starts_with(folders.scripts)) {
    // A package's tensor subclass only hands the program's call on to torch there.
    return Characters(function).view() == U"__torch_function__" ? Owner::Framework : Owner::Package;
  }
  return path.starts_with(folders.standard_library) ? Owner::Framework : Owner::User;
}

}  // namespace torchblame::python
