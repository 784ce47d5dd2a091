// The scan of mimo.h on packed sequences, none of which passes a NaN or an infinity on to another.
#pragma once

#include "faults.h"
#include "mimo.h"

namespace hk::ssm {

// What phases() was given. It leaves their faults out of packed phases. Both may be absent.
struct Turning {
  View omega;
  const float* start;
};

// `faults` must be zeros, and gets those of the inputs. y is zero at unused tokens.
void packed_scan(Context& context, const Scan& scan, const Turning& turning, const Faults& faults, const float* first,
                 void* y, float* last, float* checkpoints);

// `faults` must be the forward pass's, and gets those of the incoming gradients too.
void packed_scan_backward(Context& context, const Scan& scan, const Faults& faults, const float* checkpoints,
                          const Rows& grad_y, const float* grad_last, const ScanGrads& grads);

}  // namespace hk::ssm
