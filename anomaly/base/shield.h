#pragma once

#include <c10/util/Exception.h>

#include <exception>

#include "anomaly/base/own_errors.h"
#include "anomaly/base/thread_state.h"
#include "torchblame/errors.h"

namespace torchblame::detail {

/// Runs our part of one of the program's calls, and returns false if that has failed. Only what is
/// meant for the program is thrown on: an alarm, what its own handler has thrown, and the error of
/// a device on which its own work has failed.
template <class Work>
bool shielded(const char* where, const Work& work) {
  bool& has_handler_thrown = thread_state().has_handler_thrown;
  has_handler_thrown = false;
  try {
    work();
    return true;
  } catch (const Error&) {
    throw;
  } catch (const c10::AcceleratorError&) {
    throw;
  } catch (const std::exception& error) {
    if (has_handler_thrown) throw;
    announce_own_error(where, error.what());
    return false;
  }
}

}  // namespace torchblame::detail
