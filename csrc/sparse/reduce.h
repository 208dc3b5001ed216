// Reductions over lists of rows, channel by channel: pooling, voxelisation, depthwise convolution.
// Each output element is reduced in its list's order, so the bits repeat.
#pragma once

#include "sparse/lists.h"

namespace gridkit {

// What one input element brings to an output row.
template <class Value, class Other>
struct Seen {
  Value value, weight;
  Other other;
  int32_t source, target;
};

// A reducer's state is a value that starts at 0 and a row that starts at -1. Beside the input, it
// may read a weight for each entry, and an `Other` for each element.
template <class T, class Value = Wide<T>, class OtherType = char>
struct Reducer {
  using Element = T;
  using A = Value;
  using Other = OtherType;
  using Visit = Seen<Wide<T>, Other>;
  static constexpr bool kReadsOthers = !std::is_same_v<Other, char>, kHasWinners = false;

  const T* in;
  FloatArray<T> out;
  int64_t channels, size;  // Of the output.

  Reducer(In in, Out out) : in(in.data<T>()), out(out), channels(out.shape[1]), size(out.size()) {
    require(in.has_shape({kAny, channels}) && out.rank == 2 && channels <= 1 << 30,
            "an input [N, C] and an output [M, C], of up to 2^30 channels");
  }

  GK_SHARED_FN Wide<T> weight(Term) const { return 1; }
  GK_SHARED_FN const Other* others(Term) const { return nullptr; }  // For the first channel.
  GK_SHARED_FN Wide<T> result(A value, int64_t /* channel */) const { return Wide<T>(value); }
};

template <class T, class A = Wide<T>>
struct Sum : Reducer<T, A> {
  const Wide<T>* weights;

  Sum(In in, In weights, Out out) : Reducer<T, A>(in, out), weights(weights.data<Wide<T>>()) {}

  GK_SHARED_FN Wide<T> weight(Term term) const { return weights ? weights[term.entry] : 1; }

  GK_SHARED_FN void add(A& value, int32_t&, typename Sum::Visit seen) const {
    value += seen.weight * seen.value;
  }

  static GK_SHARED_FN void merge(A& value, int32_t&, A piece, int32_t) { value += piece; }
};

template <class T>
struct Depthwise : Reducer<T, Wide<T>, T> {
  const T *weights, *bias;

  Depthwise(In in, In weight, In bias, Out out)
      : Reducer<T, Wide<T>, T>(in, out), weights(weight.data<T>()), bias(bias.data<T>()) {}

  GK_SHARED_FN const T* others(Term term) const { return weights + term.entry * this->channels; }

  GK_SHARED_FN void add(Wide<T>& value, int32_t&, typename Depthwise::Visit seen) const {
    value += seen.value * widen(seen.other);
  }

  GK_SHARED_FN Wide<T> result(Wide<T> value, int64_t channel) const {
    return bias ? value + widen(bias[channel]) : value;
  }
};

template <class T>
struct Max : Reducer<T> {
  static constexpr bool kHasWinners = true;

  int32_t* winners;

  Max(In in, Out out, Out winners) : Reducer<T>(in, out), winners(winners.data<int32_t>()) {}

  GK_SHARED_FN void add(Wide<T>& value, int32_t& row, typename Max::Visit seen) const {
    merge(value, row, seen.value, seen.source);
  }

  // The first NaN wins, as in torch.
  static GK_SHARED_FN void merge(Wide<T>& value, int32_t& row, Wide<T> later, int32_t its_row) {
    const bool wins = (row < 0) | (!(later <= value) & (value == value));
    value = wins ? later : value;
    row = wins ? its_row : row;
  }
};

template <class T>
struct MaxGradient : Reducer<T, Wide<T>, int32_t> {
  const int32_t* winners;

  MaxGradient(In grad_out, In winners, Out grad_in)
      : Reducer<T, Wide<T>, int32_t>(grad_out, grad_in), winners(winners.data<int32_t>()) {
    require(winners.has_shape({grad_out.shape[0], this->channels}),
            "winners of the gradient's shape");
  }

  GK_SHARED_FN const int32_t* others(Term term) const {
    return winners + term.source * this->channels;
  }

  GK_SHARED_FN void add(Wide<T>& value, int32_t&, typename MaxGradient::Visit seen) const {
    value += seen.other == seen.target ? seen.value : 0;
  }
};

}  // namespace gridkit
