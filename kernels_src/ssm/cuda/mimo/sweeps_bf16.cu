// One file a dtype, so that they compile side by side.
#include "outputs.cuh"

template struct hk::ssm::mimo::Sweeps<nv_bfloat16>;
