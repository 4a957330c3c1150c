#pragma once

// Every difference between CPython versions.

#include <Python.h>

#include <cstddef>
#include <span>

#include "anomaly/stacks/trace.h"

#if PY_VERSION_HEX < 0x030F0000 && !defined(Py_GIL_DISABLED) && !defined(Py_STACKREF_DEBUG)
#define TORCHBLAME_KNOWS_FRAME_LAYOUT
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
#endif

namespace torchblame::python {

/// The address of a code object's first instruction. A frame's position is counted from it.
inline const char* bytecode_of(const void* code) {
  return static_cast<const char*>(code) + offsetof(PyCodeObject, co_code_adaptive);
}

/// A frame before its first traceable instruction is the interpreter's, and not shown in
/// tracebacks.
inline bool has_started(const PyCodeObject* code, std::ptrdiff_t offset) {
  return offset / 2 >= code->_co_firsttraceable;
}

/// A new reference to the referent, or null.
inline PyObject* referent_of(PyObject* weak) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* object = nullptr;
  PyWeakref_GetRef(weak, &object);
  return object;
#else
  PyObject* object = PyWeakref_GetObject(weak);
  return object == Py_None ? nullptr : Py_XNewRef(object);
#endif
}

inline bool has_few_digits(const PyObject* integer, std::size_t most) {
#if PY_VERSION_HEX >= 0x030C0000
  return reinterpret_cast<const PyLongObject*>(integer)->long_value.lv_tag >> 3U <= most;
#else
  const Py_ssize_t size = reinterpret_cast<const PyVarObject*>(integer)->ob_size;
  return static_cast<std::size_t>(size < 0 ? -size : size) <= most;
#endif
}

/// CPython 3.11 may raise an exception without making its object.
inline void make_exception_object() {
#if PY_VERSION_HEX < 0x030C0000
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  PyErr_Restore(type, value, traceback);
#endif
}

#ifdef TORCHBLAME_KNOWS_FRAME_LAYOUT

#if PY_VERSION_HEX >= 0x030E0000
inline const void* untagged(_PyStackRef reference) {
  return reinterpret_cast<const void*>(reference.bits & ~std::uintptr_t{3});
}
#else
inline const void* untagged(const PyObject* reference) {
  return reference;
}
#endif

inline const _PyInterpreterFrame* innermost_frame(const PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030D0000
  return thread->current_frame;
#else
  return thread->cframe->current_frame;
#endif
}

/// False for the shims that the interpreter pushes when C calls Python, and for the one beneath a
/// specialised call of `__init__`, which has no function and whose globals are not set.
inline bool runs_code([[maybe_unused]] const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return frame->owner < FRAME_OWNED_BY_INTERPRETER && untagged(frame->f_funcobj) != Py_None;
#elif PY_VERSION_HEX >= 0x030D0000
  return frame->owner != FRAME_OWNED_BY_CSTACK && frame->f_funcobj != Py_None;
#elif PY_VERSION_HEX >= 0x030C0000
  return frame->owner != FRAME_OWNED_BY_CSTACK;
#else
  return true;
#endif
}

inline detail::RawFrame raw_frame(const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return {frame->instr_ptr, untagged(frame->f_executable), nullptr};
#else
  return {frame->prev_instr, frame->f_code, nullptr};
#endif
}

inline const void* innermost_position(const PyThreadState* thread) {
  const auto* frame = innermost_frame(thread);
  return frame != nullptr && runs_code(frame) ? raw_frame(frame).position : nullptr;
}

/// Needs no GIL: a thread's frames change only when that thread runs Python.
inline std::size_t walk_own_frames(const PyThreadState* thread, const void* module_call,
                                   std::span<detail::RawFrame, detail::kMaxFrames> frames) {
  std::size_t count = 0;
  for (const auto* frame = innermost_frame(thread); frame != nullptr && count < frames.size();
       frame = frame->previous) {
    if (!runs_code(frame)) continue;
    detail::RawFrame raw = raw_frame(frame);
    if (raw.code == module_call) raw.module = untagged(frame->localsplus[0]);
    frames[count++] = raw;
  }
  return count;
}

/// Does the same up to the first frame whose code `is_last`.
template <class IsLast>
detail::ShortWalk walk_own_frames_until(const PyThreadState* thread, const void* module_call,
                                        std::span<detail::RawFrame, detail::kMaxFrames> frames,
                                        IsLast is_last) {
  detail::ShortWalk walk;
  for (const auto* frame = innermost_frame(thread); frame != nullptr && walk.count < frames.size();
       frame = frame->previous) {
    if (!runs_code(frame)) continue;
    const detail::RawFrame raw = frames[walk.count++] = raw_frame(frame);
    if (raw.code == module_call && walk.innermost_module == nullptr)
      walk.innermost_module = untagged(frame->localsplus[0]);
    if (is_last(raw.code)) break;
  }
  return walk;
}

/// Calls `visit(code, globals, variable)` for each of a thread's frames, innermost first.
/// `variable(i)` is the value of the frame's variable of that number, or null.
template <class Visit>
void each_own_frame(const PyThreadState* thread, Visit visit) {
  for (const auto* frame = innermost_frame(thread); frame != nullptr; frame = frame->previous) {
    if (!runs_code(frame)) continue;
    visit(*static_cast<const PyCodeObject*>(raw_frame(frame).code), frame->f_globals, [&](int i) {
      auto* value = static_cast<PyObject*>(const_cast<void*>(untagged(frame->localsplus[i])));
      return value != nullptr && PyCell_Check(value) ? PyCell_GET(value) : value;
    });
  }
}

/// Calls `visit(frame, second_variable)` for each frame of another thread, innermost first. That
/// thread may be running, so all is fetched by `read(address, into)`, which may fail.
template <class Read, class Visit>
void each_foreign_frame(const void* thread, Read read, Visit visit) {
  PyThreadState state{};
  if (!read(thread, state)) return;
#if PY_VERSION_HEX < 0x030D0000
  _PyCFrame of_c{};
  if (!read(state.cframe, of_c)) return;
  state.cframe = &of_c;
#endif
  const _PyInterpreterFrame* next = innermost_frame(&state);
  _PyInterpreterFrame frame{};
  for (std::size_t count = 0; count < detail::kMaxFrames && next != nullptr && read(next, frame);
       ++count, next = frame.previous) {
    std::array<std::remove_cvref_t<decltype(frame.localsplus[0])>, 2> variables{};
    read(static_cast<const void*>(&next->localsplus), variables);
    if (runs_code(&frame)) visit(raw_frame(&frame), untagged(variables[1]));
  }
}

#else

template <class Visit>
void each_own_frame(const PyThreadState* /*thread*/, Visit /*visit*/) {}

template <class Read, class Visit>
void each_foreign_frame(const void* /*thread*/, Read /*read*/, Visit /*visit*/) {}

#endif

/// Calls `visit(name, value)` for each variable of a function's frame. The result is false if
/// `f_locals` must be used instead, which before 3.13 makes a copy that keeps each value alive.
template <class Visit>
bool each_variable([[maybe_unused]] PyFrameObject* frame, [[maybe_unused]] Visit visit) {
#if defined(TORCHBLAME_KNOWS_FRAME_LAYOUT) && PY_VERSION_HEX < 0x030D0000
  const _PyInterpreterFrame* inner = frame->f_frame;
  const PyCodeObject* code = inner->f_code;
  if ((code->co_flags & CO_OPTIMIZED) == 0) return false;
  for (int i = 0; i < code->co_nlocalsplus; ++i) {
    PyObject* value = inner->localsplus[i];
    if (value != nullptr && PyCell_Check(value)) value = PyCell_GET(value);
    if (value != nullptr) visit(PyTuple_GET_ITEM(code->co_localsplusnames, i), value);
  }
  return true;
#else
  return false;
#endif
}

}  // namespace torchblame::python
