// One file a dtype, so that they compile side by side.
#include "project.cuh"

template void hk::moe::sm90::project<half>(const Launcher&, const Projection&, const Routing&);
