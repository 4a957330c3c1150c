#pragma once

#include "torchblame/anomaly.h"
#include "torchblame/check.h"
