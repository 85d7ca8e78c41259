// The --lora flags that a file of adapters implies.
#pragma once

#include "engine/options.h"

// Those of the last of `weights` that has adapters without their base. It sets none if there is no such file.
How flags_of_saved_adapters(const Strings *weights, Arena *arena);
