// `product` of gemm.h: picks the tier, and splits a long depth among thread blocks.
#include <algorithm>

#include "finish.cuh"

namespace hk::gemm {
namespace {

constexpr int kThreads = 256;
constexpr int kLeastStepsPerSplit = 8;

template <class T>
__global__ void __launch_bounds__(kThreads)
    add_parts(const float* parts, int splits, const Matrix out, const Epilogue epilogue) {
  follow_previous_kernel();
  const unsigned size = out.rows * out.cols, index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= size) return;
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) sum += parts[split * size + index];
  const int row = index / unsigned(out.cols), col = index % unsigned(out.cols);
  Finish(epilogue, out.dtype).single<T>(out.at(row, col), out.dtype, sum, row, col);
}

// All splits together have no more tiles than run at once, which bounds their memory.
template <class Launch>
void run(const Launcher& launch, Product product, const Tiling& tiling, Launch launch_product) {
  const int64_t tiles = int64_t(ceil_div(product.rows, tiling.rows)) * ceil_div(product.cols, tiling.cols);
  product.splits = std::max<int64_t>(std::min<int64_t>(tiling.at_once / tiles, product.steps / kLeastStepsPerSplit), 1);
  if (product.splits == 1) return launch_product(launch, product);

  const Matrix out = product.out;
  const Epilogue epilogue = product.epilogue;
  float* parts = launch.context.scratch<float>(product.splits * out.rows * out.cols);
  product.out = {parts, product.splits * out.rows, out.cols, out.cols, 1, Dtype::kFloat32};
  product.epilogue = {};
  launch_product(launch, product);
  add_splits(launch, parts, product.splits, product.dtype, out, epilogue);
}

}  // namespace

void add_splits(const Launcher& launch, const float* parts, int splits, Dtype dtype, const Matrix& out,
                const Epilogue& epilogue) {
  with_half_type(dtype, [&](auto type) {
    launch(add_parts<decltype(type)>, {ceil_div(out.rows * out.cols, kThreads), kThreads}, parts, splits, out,
           epilogue);
  });
}

bool in_one_pass([[maybe_unused]] Context& context, [[maybe_unused]] const GradProducts& products) {
#ifdef HK_TIER_SM90A
  const Launcher launch(context);
  if (launch.sm90a) return sm90::in_one_pass(launch, products);
#endif
  return false;
}

void product(Context& context, const Matrix& a, const Matrix& b, const Matrix& out, const Epilogue& epilogue) {
  const Launcher launch(context);
  const Product product{
      Factor(a), Factor(b.transposed()), int(a.rows), int(b.cols), int(ceil_div(a.cols, kStepDepth)), 1, a.dtype, out,
      epilogue};
#ifdef HK_TIER_SM90A
  if (suits_sm90(launch, product.a, product.b))
    return run(launch, product, sm90::tiling(launch, b.cols), sm90::product);
#endif
  run(launch, product, sm80::tiling(launch), sm80::product);
}

}  // namespace hk::gemm
