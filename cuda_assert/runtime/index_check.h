#pragma once

#include "anomaly/ops/indices.h"

namespace torchblame::detail {

/// Tests an op's indices just ahead of its own kernel, whose assert would not say where it was.
void launch_index_checks(const Call& call);

}  // namespace torchblame::detail
