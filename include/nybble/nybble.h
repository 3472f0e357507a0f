#pragma once

#include "nybble/activations.h"
#include "nybble/attention.h"
#include "nybble/decoder.h"
#include "nybble/device.h"
#include "nybble/error.h"
#include "nybble/feed_forward.h"
#include "nybble/linear.h"
#include "nybble/tensor.h"
#include "nybble/weight.h"
