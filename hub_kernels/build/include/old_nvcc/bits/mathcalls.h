// glibc 2.42 declares rsqrt and rsqrtf as noexcept, which clashes with CUDA's own declarations before 13.2.
// So glibc's get other names. It includes this file once for each floating-point type.
#define rsqrt(...) hub_kernels_rsqrt(__VA_ARGS__)
#define rsqrtf(...) hub_kernels_rsqrtf(__VA_ARGS__)
#include_next <bits/mathcalls.h>
#undef rsqrt
#undef rsqrtf
