// The ops of mra.h as sequences of launches. Nothing here waits for the device.
#include <algorithm>

#include "kernels.cuh"

namespace hk::mra {
namespace {

// Calls function(fine, coarse) with the Passes for this input. The means are always in fp32.
template <class Function>
void with_passes(const Attention& attention, Function function) {
  const Passes<Tf32, Level::kCoarse> coarse;
  if (attention.dtype == Dtype::kBFloat16) return function(Passes<BFloat16, Level::kFine>{}, coarse);
  if (attention.dtype == Dtype::kFloat16) return function(Passes<Float16, Level::kFine>{}, coarse);
  if (attention.allow_tf32) return function(Passes<Tf32, Level::kFine>{}, coarse);
  function(Passes<Float32, Level::kFine>{}, Passes<Float32, Level::kCoarse>{});
}

}  // namespace

void select(Context& context, const Sizes& sizes, const Summary& summary, float scale, const Budget& budget,
            uint32_t* selection) {
  const Launcher launch(context);
  const int64_t words = sizes.all_heads() * sizes.blocks() * sizes.words();
  if (budget.blocks == 0) return launch.clear(selection, words);
  uint32_t* keys = context.scratch<uint32_t>(words * 32);
  rank_pairs(launch, sizes, summary, scale, budget, keys);
  keep_best_pairs(launch, sizes, keys, std::min(budget.blocks, sizes.blocks() * sizes.blocks()), selection);
}

void attend(Context& context, const Attention& attention, const Heads& out, const Normalizers& normalizers) {
  const Launcher launch(context);
  const Sizes& sizes = attention.sizes;
  const int64_t all_blocks = sizes.all_heads() * sizes.blocks();
  Forward pass{.layout = {sizes, attention.summary.tokens},
               .selection = attention.selection,
               .scale = attention.scale,
               .means = {attention.summary, sizes},
               .out = out,
               .normalizers = normalizers};
  with_passes(attention, [&](auto fine, auto coarse) {
    if (attention.full) {
      pass.inputs = three_by_block(attention.summary.means, sizes);
      pass.coarse_sums = by_block(context.scratch<float>(all_blocks * sizes.dim), sizes);
      pass.seeds = context.scratch<Seed>(all_blocks);
      coarse.forward(launch, pass, sizes.all_heads());
    }
    pass.inputs = attention.inputs;
    fine.forward(launch, pass, sizes.all_heads());
  });
}

void attend_backward(Context& context, const Attention& attention, const Heads& out, const Normalizers& normalizers,
                     const Heads& grad_out, const Qkv& grads) {
  const Launcher launch(context);
  const Sizes& sizes = attention.sizes;
  const int64_t all_blocks = sizes.all_heads() * sizes.blocks(), by_block_size = all_blocks * sizes.dim;
  uint32_t* transposed = context.scratch<uint32_t>(all_blocks * sizes.words());
  RowStats* stats = context.scratch<RowStats>((all_blocks + sizes.all_heads() * sizes.words()) * kBlock);
  RowStats* coarse_stats = attention.full ? stats + all_blocks * kBlock : nullptr;
  float* block_rows = context.scratch<float>((attention.full ? 4 : 1) * by_block_size);
  const Heads by_blocks = by_block(block_rows, sizes);
  transpose_selection(launch, sizes, attention.selection, transposed);
  prepare_backward(launch, attention, out, normalizers, grad_out, stats, coarse_stats, block_rows);

  Backward pass{.layout = {sizes, attention.summary.tokens},
                .inputs = attention.inputs,
                .selection = attention.selection,
                .transposed_selection = transposed,
                .scale = attention.scale,
                .grad_out = grad_out,
                .stats = stats,
                .grads = grads,
                .mean_grads = {by_blocks, by_blocks, by_blocks}};
  with_passes(attention, [&](auto fine, auto coarse) {
    if (attention.full) {
      Backward over_means = pass;
      over_means.inputs = three_by_block(attention.summary.means, sizes);
      over_means.grad_out = by_blocks;
      over_means.stats = coarse_stats;
      over_means.grads = pass.mean_grads = three_by_block(block_rows + by_block_size, sizes);
      coarse.backward(launch, over_means, sizes.all_heads());
    }
    fine.backward(launch, pass, sizes.all_heads());
  });
}

}  // namespace hk::mra
