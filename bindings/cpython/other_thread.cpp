// Reads the frames of a thread that may be running. Each object is copied through the kernel, so
// that a stale pointer is an error and no crash, and only the copies are looked at.

#include "bindings/cpython/other_thread.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "anomaly/stacks/sketch.h"
#include "bindings/cpython/frozen.h"
#include "bindings/cpython/python_compat.h"

namespace torchblame::python {
namespace {

constexpr std::size_t kMaxCopiedBytes = 4 << 20;

PyObject* empty_tuple = nullptr;

struct ForeignFrame {
  detail::RawFrame raw;
  const void* second_variable;
};

class Copies {
 public:
  Copies() = default;
  ~Copies() {
    if (memory_ >= 0) close(memory_);
  }
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;

  std::vector<ForeignFrame> frames_of(const void* thread) const {
    std::vector<ForeignFrame> frames;
    each_foreign_frame(
        thread, [&](const void* from, auto& into) { return read(from, &into, sizeof(into)); },
        [&](detail::RawFrame raw, const void* second) { frames.push_back({raw, second}); });
    return frames;
  }

  /// The copy has only its names and its table of lines.
  PyCodeObject* of_code(const void* address) {
    auto* code = object<PyCodeObject>(address, PyCode_Type, sizeof(PyCodeObject));
    if (code == nullptr) return nullptr;
    code->co_names = code->co_localsplusnames = empty_tuple;
    code->co_linetable = of_bytes(code->co_linetable);
    for (PyObject** name : {&code->co_filename, &code->co_name, &code->co_qualname}) {
      *name = of_text(*name);
      if (*name == nullptr) return nullptr;
    }
    return code->co_linetable == nullptr ? nullptr : code;
  }

  /// A number that does not fit the copy is too large to be read at all.
  PyObject* of_integer(const void* address) {
    constexpr std::size_t kDigits = 3;
    auto* copy =
        object<PyObject>(address, PyLong_Type, sizeof(PyLongObject) + (kDigits * sizeof(digit)));
    return copy != nullptr && has_few_digits(copy, kDigits) ? copy : nullptr;
  }

 private:
  bool read(const void* from, void* into, std::size_t bytes) const {
    return pread(memory_, into, bytes,
                 static_cast<off_t>(reinterpret_cast<std::uintptr_t>(from))) ==
           static_cast<ssize_t>(bytes);
  }

  template <class Object>
  Object* object(const void* address, const PyTypeObject& type, std::size_t bytes) {
    if (address == nullptr || bytes > kMaxCopiedBytes) return nullptr;
    void* copy = blocks_.emplace_back(bytes + sizeof(Object)).data();
    const bool is_right =
        read(address, copy, bytes) && static_cast<PyObject*>(copy)->ob_type == &type;
    return is_right ? static_cast<Object*>(copy) : nullptr;
  }

  PyObject* of_bytes(const void* address) {
    constexpr std::size_t kHead = offsetof(PyBytesObject, ob_sval);
    const auto* head = object<PyVarObject>(address, PyBytes_Type, kHead);
    if (head == nullptr || head->ob_size < 0) return nullptr;
    return object<PyObject>(address, PyBytes_Type, kHead + head->ob_size + 1);
  }

  PyObject* of_text(const void* address) {
    const auto* head = object<PyASCIIObject>(address, PyUnicode_Type, sizeof(PyASCIIObject));
    if (head == nullptr || head->state.compact == 0 || head->length < 0) return nullptr;
    const std::size_t start =
        head->state.ascii != 0 ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
    return object<PyObject>(address, PyUnicode_Type,
                            start + ((head->length + 1) * head->state.kind));
  }

  int memory_ = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
  std::deque<std::vector<std::byte>> blocks_;
};

}  // namespace

void prepare_looks_at_threads() {
  empty_tuple = PyTuple_New(0);
}

detail::ThreadSketch look_at_other_thread(detail::FrameSource& source, const void* thread) {
  if (thread == nullptr) return {};
  Copies copies;
  const std::vector<ForeignFrame> frames = copies.frames_of(thread);
  std::vector<PyCodeObject*> codes;
  for (const ForeignFrame& frame : frames) codes.push_back(copies.of_code(frame.raw.code));
  // Only the code of a frame that is still there is sure to have lived while it was copied.
  const std::vector<ForeignFrame> later = copies.frames_of(thread);
  std::size_t first = frames.size();
  for (auto same = later.rbegin(); first > 0 && same != later.rend(); ++same, --first) {
    if (same->raw.code != frames[first - 1].raw.code || codes[first - 1] == nullptr) break;
  }
  std::vector<detail::RawFrame> copied;
  DatasetIndex index;
  for (std::size_t i = first; i < frames.size(); ++i) {
    const auto offset =
        static_cast<const char*>(frames[i].raw.position) - bytecode_of(frames[i].raw.code);
    copied.push_back({bytecode_of(codes[i]) + offset, codes[i], nullptr});
    index.offer(*codes[i], copies.of_integer(frames[i].second_variable));
  }
  return {detail::sketch_of(source, copied), index.value(),
          first < frames.size() && waits_for_ranks(*codes[first])};
}

}  // namespace torchblame::python
