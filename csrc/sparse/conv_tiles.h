// How a CUDA convolution is cut into tiles, one for each block.
#pragma once

#include "sparse/pipeline.h"

namespace gridkit {

template <class T>
struct Forward {
  Conv<T> op;
  ChunkedRows<T> features;
  ChunkedWeight<T> weight;
  // The offsets of the first `shared_rows` columns are divided among `shares` blocks. Each such
  // tile has room for the sums of each share, and a count of those that have arrived.
  Wide<T>* partials;
  int64_t* arrivals;
  int shares, shared_rows;
  int stages = 0, offsets_at_once = 0;
  // Rows of one or two chunks leave room in a stage, so a step takes 2^packing offsets. `terms` is
  // the input channels, or then a stage's depth.
  int packing = 0, terms = 0;
};

// What this block computes. The tiles that are shared come first.
template <int Width>
struct ForwardTile {
  int64_t column;
  int group, channel, channels;  // Its first channel in the group, and how many it has.
  int share, shares;

  template <class T>
  static unsigned count(const Forward<T>& job) {
    const int64_t down = ceil_div(job.op.map.columns, kTileRows) +
                         ceil_div(job.shared_rows, kTileRows) * (job.shares - 1);
    return unsigned(down * job.op.channels.groups * ceil_div(job.op.channels.out, Width));
  }

  template <class T>
  __device__ explicit ForwardTile(const Forward<T>& job) {
    const unsigned across = (job.op.channels.out + Width - 1) / Width;
    channel = blockIdx.x % across * Width;
    channels = smaller(Width, job.op.channels.out - channel);
    group = blockIdx.x / across % job.op.channels.groups;
    const unsigned down = blockIdx.x / across / job.op.channels.groups;
    const unsigned shared = (job.shared_rows + kTileRows - 1u) / kTileRows;
    const bool is_shared = down < shared * job.shares;
    shares = is_shared ? job.shares : 1;
    share = down % shares;
    column = int64_t(is_shared ? down / shares : down - shared * (job.shares - 1)) * kTileRows;
  }
};

}  // namespace gridkit
