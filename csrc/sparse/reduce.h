// Reductions over lists of rows, channel by channel: pooling, voxelisation, depthwise convolution.
// Each output element is reduced by one thread in the list's order, so the bits repeat.
#pragma once

#include "sparse/map.h"

namespace gridkit {

// One list for each column of a map. An entry is an offset.
struct Windows {
  Map map;

  GK_SHARED_FN int64_t count() const { return map.columns; }
  GK_SHARED_FN int64_t begin(int64_t) const { return 0; }
  GK_SHARED_FN int64_t end(int64_t) const { return map.offsets; }
  GK_SHARED_FN int64_t source(int64_t list, int64_t entry) const { return map.source(entry, list); }
  GK_SHARED_FN int64_t target(int64_t list) const { return map.target(list); }
  int64_t entries() const { return map.columns * map.offsets; }
};

struct Segments {
  const int64_t *rows, *starts;
  int64_t segments, total, input_rows;

  // Without `rows`, each entry is the row of its own number.
  Segments(In rows, In starts, int64_t input_rows)
      : rows(rows.data<int64_t>()),
        starts(starts.data<int64_t>()),
        segments(starts.size() - 1),
        total(rows.given() ? rows.size() : input_rows),
        input_rows(input_rows) {
    require((!rows.given() || rows.rank == 1) && starts.rank == 1 && segments >= 0,
            "rows [E] and starts [V + 1]");
  }

  GK_SHARED_FN int64_t count() const { return segments; }
  GK_SHARED_FN int64_t begin(int64_t list) const { return larger<int64_t>(starts[list], 0); }
  GK_SHARED_FN int64_t end(int64_t list) const { return smaller(starts[list + 1], total); }
  GK_SHARED_FN int64_t source(int64_t, int64_t entry) const {
    if (rows == nullptr) return entry;
    return is_index(rows[entry], input_rows) ? rows[entry] : -1;
  }
  GK_SHARED_FN int64_t target(int64_t list) const { return list; }
  int64_t entries() const { return total; }
};

// Merges the starts of the segments with the multiples of `piece`. Among equals, the starts come
// first. A target that is out of range lies before the first segment, or after the last.
struct Cuts {
  int64_t *cuts, *starts;
  int64_t entries, segments, piece;

  Cuts(In targets, int64_t piece, Out cuts, Out starts)
      : cuts(cuts.data<int64_t>()),
        starts(starts.data<int64_t>()),
        entries(targets.size()),
        segments(starts.size() - 1),
        piece(piece) {
    require(targets.rank == 1 && segments >= 0, "targets [E] and starts [V + 1]");
    require(piece > 0 && cuts.size() == starts.size() + multiples(), "room for every cut");
  }

  GK_SHARED_FN int64_t multiples() const { return ceil_div(entries, piece); }

  // How many segments start at or before an entry with this target.
  GK_SHARED_FN int64_t started(int64_t target) const {
    return larger<int64_t>(-1, smaller(target, segments)) + 1;
  }

  GK_SHARED_FN void at_segment(int64_t segment, int64_t entry) const {
    starts[segment] = segment + ceil_div(entry, piece);
    cuts[starts[segment]] = entry;
  }

  GK_SHARED_FN void at_multiple(int64_t multiple, int64_t target) const {
    cuts[multiple + started(target)] = multiple * piece;
  }
};

// One item for each segment, for the end of the last, and for each multiple.
struct CutSorted {
  Cuts cuts;
  const int32_t* targets;

  int64_t items() const { return cuts.segments + 1 + cuts.multiples(); }

  GK_SHARED_FN void operator()(int64_t item) const {
    if (item > cuts.segments) {
      const int64_t multiple = item - cuts.segments - 1;
      return cuts.at_multiple(multiple, targets[multiple * cuts.piece]);
    }
    int64_t low = 0;
    for (int64_t high = cuts.entries; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (targets[middle] < item) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    cuts.at_segment(item, low);
  }
};

// One input element on its way to an output row.
struct Visit {
  int64_t entry, source, target, channel;
};

// A reducer's state is a value that starts at 0 and a row that starts at -1.
template <class T, class Result, class Value = Wide<T>>
struct Reducer {
  using A = Value;

  const T* in;
  Result* out;
  int64_t channels;

  Reducer(In in, Out out) : in(in.data<T>()), out(out.data<Result>()), channels(out.shape[1]) {
    require(in.has_shape({kAny, channels}) && out.rank == 2,
            "an input [N, C] and an output [M, C]");
  }

  GK_SHARED_FN A read(Visit v) const { return widen(in[v.source * channels + v.channel]); }

  GK_SHARED_FN void finish(A value, int32_t, int64_t target, int64_t channel) const {
    out[target * channels + channel] = narrow<Result>(Wide<Result>(value));
  }
};

template <class T, class Result, class A = Wide<Result>>
struct Sum : Reducer<T, Result, A> {
  const Wide<T>* weights;

  Sum(In in, In weights, Out out)
      : Reducer<T, Result, A>(in, out), weights(weights.data<Wide<T>>()) {}

  GK_SHARED_FN void step(A& value, int32_t&, Visit v) const {
    value += weights != nullptr ? weights[v.entry] * this->read(v) : this->read(v);
  }
};

// Adds the sums of a segment's pieces, of which there may be millions. A mean is rounded only once.
template <class T, class Result>
struct Total : Reducer<T, Result, double> {
  const int64_t* divisors;

  Total(In in, In divisors, Out out)
      : Reducer<T, Result, double>(in, out), divisors(divisors.data<int64_t>()) {}

  GK_SHARED_FN void step(double& value, int32_t&, Visit v) const { value += this->read(v); }

  GK_SHARED_FN void finish(double value, int32_t row, int64_t target, int64_t channel) const {
    if (divisors != nullptr) value /= double(divisors[target]);
    Reducer<T, Result, double>::finish(value, row, target, channel);
  }
};

template <class T>
struct Depthwise : Reducer<T, T> {
  const T *weight, *bias;

  Depthwise(In in, In weight, In bias, Out out)
      : Reducer<T, T>(in, out), weight(weight.data<T>()), bias(bias.data<T>()) {}

  GK_SHARED_FN void step(Wide<T>& value, int32_t&, Visit v) const {
    value += this->read(v) * widen(weight[v.entry * this->channels + v.channel]);
  }

  GK_SHARED_FN void finish(Wide<T> value, int32_t row, int64_t target, int64_t channel) const {
    Reducer<T, T>::finish(bias ? value + widen(bias[channel]) : value, row, target, channel);
  }
};

template <class T>
struct Max : Reducer<T, T> {
  int32_t* winners;

  Max(In in, Out out, Out winners) : Reducer<T, T>(in, out), winners(winners.data<int32_t>()) {}

  // The first NaN wins, as in torch.
  GK_SHARED_FN void step(Wide<T>& value, int32_t& row, Visit v) const {
    const Wide<T> seen = this->read(v);
    const bool wins = (row < 0) | (!(seen <= value) & (value == value));
    value = wins ? seen : value;
    row = wins ? int32_t(v.source) : row;
  }

  GK_SHARED_FN void finish(Wide<T> value, int32_t row, int64_t target, int64_t channel) const {
    Reducer<T, T>::finish(value, row, target, channel);
    winners[target * this->channels + channel] = row;
  }
};

template <class T>
struct MaxGradient : Reducer<T, T> {
  const int32_t* winners;

  MaxGradient(In grad_out, In winners, Out grad_in)
      : Reducer<T, T>(grad_out, grad_in), winners(winners.data<int32_t>()) {
    require(winners.has_shape({grad_out.shape[0], this->channels}),
            "winners of the gradient's shape");
  }

  GK_SHARED_FN void step(Wide<T>& value, int32_t&, Visit v) const {
    const Wide<T> gradient = this->read(v);
    value += winners[v.source * this->channels + v.channel] == int32_t(v.target) ? gradient : 0;
  }
};

}  // namespace gridkit
