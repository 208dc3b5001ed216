// The operands of a convolution and of its weight gradient.
#pragma once

#include "common/workspace.h"
#include "sparse/map.h"
#include "sparse/tail.h"

namespace gridkit {

constexpr int64_t kMaxChannels = 1 << 30;

struct Channels {
  int in, out;  // Of one group.
  int groups;

  // `weight` ends in [Cin / groups, Cout].
  Channels(In features, In weight) {
    require(features.rank == 2 && weight.rank >= 3, "features [N, Cin] and a weight of 3 axes");
    const int64_t group_in = weight.shape[weight.rank - 2], total_in = features.shape[1];
    const int64_t total_out = weight.shape[weight.rank - 1];
    require(
        within<int64_t>(total_in, 1, kMaxChannels) && within<int64_t>(total_out, 1, kMaxChannels),
        "1 to 2^30 channels");
    // An expanded weight takes no memory, so the size of its copy in bytes could overflow.
    require(weight.size() < int64_t(1) << 38, "a weight of fewer than 2^38 elements");
    require(group_in > 0 && total_in % group_in == 0 && total_out % (total_in / group_in) == 0,
            "a weight [K, Cin / groups, Cout], with groups that divide Cin and Cout");
    in = int(group_in), groups = int(total_in / group_in), out = int(total_out / groups);
  }

  GK_SHARED_FN int64_t all_in() const { return int64_t(in) * groups; }
  GK_SHARED_FN int64_t all_out() const { return int64_t(out) * groups; }
  bool depthwise() const { return in == 1 && out == 1; }
};

// The checks of a forward kernel, whether it is depthwise or not.
inline Channels checked_channels(In features, In weight, In bias, const Map& map,
                                 const TailArguments& tail, Out out) {
  const Channels channels(features, weight);
  require(!channels.depthwise() || !tail.any(), "no normalisation in a depthwise layer's pass");
  require(weight.has_shape({map.offsets, kAny, kAny}), "a weight for each offset of the table");
  require(!bias.given() || bias.has_shape({channels.all_out()}), "a bias [Cout]");
  require(out.has_shape({map.columns, channels.all_out()}), "an output [M, Cout]");
  return channels;
}

inline Channels checked_gradient_channels(In features, In grad_out, const Map& map, Out out) {
  const Channels channels(features, out);
  require(grad_out.has_shape({map.columns, channels.all_out()}),
          "a gradient [M, Cout], with a row for each column of the map");
  require(out.has_shape({map.offsets, kAny, kAny}), "an output [K, Cin / groups, Cout]");
  return channels;
}

// In elements. `depth` or `column` is 1, and `column` if there are groups. With a negative `offset`
// the last offset's weights come first.
struct WeightStrides {
  int64_t offset, depth, column;

  static WeightStrides of(Ints numbers) {
    require(numbers.size() == 3, "a stride for each axis of the weight");
    return {numbers[0], numbers[1], numbers[2]};
  }
};

// The two plans of gridkit/sparse/_ops/tiles.py, which explains them.
struct ForwardPlan {
  int width, shares, shared_rows;
  bool allow_tf32, allow_wgmma;

  static ForwardPlan of(Ints numbers) {
    require(numbers.size() == 5, "a plan of five numbers");
    return {numbers[0], numbers[1], numbers[2], numbers[3] != 0, numbers[4] != 0};
  }
};

struct GradientPlan {
  int side, shares;  // The CPU and a depthwise layer read only the shares.
  bool allow_tf32, allow_wgmma;

  static GradientPlan of(Ints numbers) {
    require(numbers.size() == 4, "a plan of four numbers");
    return {numbers[0], numbers[1], numbers[2] != 0, numbers[3] != 0};
  }
};

template <class T>
struct Conv {
  Map map;
  Channels channels;
  WeightStrides strides;
  const T *features, *weight, *bias;
  Tail<T> tail;
  T* out;

  Conv(In features, In weight, WeightStrides strides, In bias, const Map& map, const Tail<T>& tail,
       Out out)
      : map(map),
        channels(features, weight),
        strides(strides),
        features(features.data<T>()),
        weight(weight.data<T>() - smaller<int64_t>(strides.offset, 0) * (map.offsets - 1)),
        bias(bias.data<T>()),
        tail(tail),
        out(out.data<T>()) {}

  GK_SHARED_FN const T* input_row(int64_t row, int group) const {
    return features + row * channels.all_in() + group * channels.in;
  }

  GK_SHARED_FN const T* weight_row(int64_t offset, int channel, int group) const {
    return weight + offset * strides.offset + channel * strides.depth + group * channels.out;
  }

  // As for an input gradient, which reads the layer's weights where they lie.
  GK_SHARED_FN bool is_transposed() const { return strides.column != 1; }

  GK_SHARED_FN T* output_row(int64_t column, int group) const {
    return out + map.target(column) * channels.all_out() + group * channels.out;
  }

  GK_SHARED_FN Wide<T> bias_at(int group, int channel) const {
    return bias != nullptr && channel < channels.out ? widen(bias[group * channels.out + channel])
                                                     : 0;
  }
};

void depthwise_forward(const Context& context, In features, In weight, In bias, const Map& map,
                       Out out);

}  // namespace gridkit
