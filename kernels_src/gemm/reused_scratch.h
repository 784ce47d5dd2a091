#pragma once

#include <vector>

#include "common/context.h"

namespace hk::gemm {

// Hands out the same memory again after each `rewind`, so that a call's scratch doesn't grow with its runs.
class ReusedScratch final : public Context {
 public:
  explicit ReusedScratch(Context& source) : source_(source) {
    device = source.device;
    stream = source.stream;
  }

  void rewind() { next_ = 0; }

  void* scratch_bytes(int64_t bytes) override {
    if (next_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[next_++];
    if (block.bytes < bytes) block = {source_.scratch_bytes(bytes), bytes};
    return block.data;
  }

 private:
  struct Block {
    void* data = nullptr;
    int64_t bytes = -1;
  };

  Context& source_;
  std::vector<Block> blocks_;
  size_t next_ = 0;
};

}  // namespace hk::gemm
