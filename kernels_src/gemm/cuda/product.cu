// `product` of gemm.h: picks the tier, and splits a long depth among thread blocks.
#include "finish.cuh"

namespace hk::gemm {
namespace {

constexpr int kThreads = 256;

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
  if (launch.wgmma) return sm90::in_one_pass(launch, products);
#endif
  return false;
}

Product product_of(const Matrix& a, const Matrix& b, const Matrix& out, const Epilogue& epilogue) {
  const int steps = ceil_div(a.cols, kStepDepth);
  return {Factor(a), Factor(b.transposed()), int(a.rows), int(b.cols), steps, 1, a.dtype, out, epilogue};
}

Tiling tiling_for(const Launcher& launch, [[maybe_unused]] const Product& product) {
#ifdef HK_TIER_SM90A
  if (suits_sm90(launch, product.a, product.b)) return sm90::tiling(launch, product.cols);
#endif
  return sm80::tiling(launch);
}

void launch_product(const Launcher& launch, const Product& product) {
#ifdef HK_TIER_SM90A
  if (suits_sm90(launch, product.a, product.b)) return sm90::product(launch, product);
#endif
  sm80::product(launch, product);
}

void product(Context& context, const Matrix& a, const Matrix& b, const Matrix& out, const Epilogue& epilogue) {
  const Launcher launch(context);
  Product product = product_of(a, b, out, epilogue);
  product.splits = splits_for(tiling_for(launch, product), product.rows, product.cols, product.steps);
  if (product.splits == 1) return launch_product(launch, product);

  float* parts = context.scratch<float>(product.splits * out.rows * out.cols);
  product.out = {parts, product.splits * out.rows, out.cols, out.cols, 1, Dtype::kFloat32};
  product.epilogue = {};
  launch_product(launch, product);
  add_splits(launch, parts, product.splits, product.dtype, out, epilogue);
}

}  // namespace hk::gemm
