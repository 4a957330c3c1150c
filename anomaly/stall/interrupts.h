#pragma once

// A Python handler never runs in a thread that is stuck. So in a rank SIGINT and SIGTERM are noted
// on their way to the handlers that the program has.

namespace torchblame::detail {

void overhear_interrupts();
/// The program has set a handler, and may have put it in the place of ours.
void overhear_new_handlers();

struct Interrupt {
  int signal = 0;
  double time = 0;
};

Interrupt latest_interrupt();

}  // namespace torchblame::detail
