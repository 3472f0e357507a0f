// Checks that every operator on a packed weight makes.
#pragma once

#include "nybble/weight.h"
#include "runtime/check.h"

namespace nybble {

void validate(const Checker& check, const WeightSpec& spec);
void validate(const Checker& check, const Weight& weight);

}  // namespace nybble
