// Kernels take pointers and sizes. Each backend defines this one; `stream` is null on the CPU.
#pragma once

#include <cstdint>

void scale(const float* x, float* out, int64_t count, float factor, void* stream);
