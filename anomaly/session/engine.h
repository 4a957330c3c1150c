#pragma once

namespace torchblame::detail {

/// Puts our engine in front of torch's, so that new nodes get a `NodeTrace`, or takes it away.
void interpose_engine(bool on);

/// True if torch's engine belongs to a Python interpreter, whose nodes need a dictionary.
bool engine_belongs_to_python();

}  // namespace torchblame::detail
