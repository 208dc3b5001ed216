// The operands of the CPU's weight gradient, which sums runs of the map's columns apart.
#pragma once

#include "sparse/conv.h"

namespace gridkit {

// Room for a weight gradient's partial sums [S, K, Cin / groups, Cout], for S equal runs of the
// map's columns. A single run is summed in the output itself, if that is wide.
inline Array room_for_runs(const Context& context, int shares, In features, Out out) {
  const int64_t runs = larger(shares, 1);
  const bool is_double = features.dtype == DType::float64;
  const DType wide = is_double ? DType::float64 : DType::float32;
  require(out.dtype == features.dtype || out.dtype == wide, "an output in T or its wide type");
  Array sums{out.address, wide, 4, {runs, out.shape[0], out.shape[1], out.shape[2]}};
  if (runs == 1 && out.dtype == wide) return sums;
  Workspace workspace;
  uint32_t* words;
  workspace.reserve(words, sums.size() * (is_double ? 2 : 1));
  workspace.allocate(context);
  sums.address = words;
  return sums;
}

template <class T>
struct WeightGradient {
  Map map;
  Channels channels;
  const T *features, *grad_out;
  Wide<T>* partials;
  int splits;

  WeightGradient(In features, In grad_out, const Map& map, Out partials)
      : map(map),
        channels(features, partials),
        features(features.data<T>()),
        grad_out(grad_out.data<T>()),
        partials(partials.data<Wide<T>>()),
        splits(int(partials.shape[0])) {
    require(grad_out.has_shape({map.columns, channels.all_out()}),
            "a gradient [M, Cout], with a row for each column of the map");
    require(splits > 0 && partials.has_shape({splits, map.offsets, kAny, kAny}),
            "partial sums [S, K, Cin / groups, Cout]");
  }

  GK_SHARED_FN const T* input_row(int64_t row, int group) const {
    return features + row * channels.all_in() + group * channels.in;
  }

  GK_SHARED_FN const T* gradient_row(int64_t row, int group) const {
    return grad_out + row * channels.all_out() + group * channels.out;
  }

  GK_SHARED_FN Wide<T>* partial_row(int64_t split, int offset, int channel, int group) const {
    const int64_t row = (split * map.offsets + offset) * channels.in + channel;
    return partials + row * channels.all_out() + group * channels.out;
  }
};

// Adds the S partial sums of one element, in their order.
template <class T>
struct SumPartials {
  const Wide<T>* partials;
  T* out;
  int64_t size, count;

  SumPartials(In partials, Out out)
      : partials(partials.data<Wide<T>>()),
        out(out.data<T>()),
        size(out.size()),
        count(partials.shape[0]) {}

  GK_SHARED_FN void operator()(int64_t element) const {
    double total = partials[element];
    for (int64_t s = 1; s < count; ++s) total += partials[s * size + element];
    out[element] = narrow<T>(Wide<T>(total));
  }
};

}  // namespace gridkit
