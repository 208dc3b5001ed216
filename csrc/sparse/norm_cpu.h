// A Tail for the CPU, whose factors are arrays that a loop over the channels reads as vectors.
#pragma once

#include <vector>

#include "common/parallel.h"
#include "sparse/tail.h"

namespace gridkit {

template <class A>
struct Affines {
  const A *means, *scales, *shifts;

  GK_SHARED_FN Affine<A> operator[](int64_t c) const { return {means[c], scales[c], shifts[c]}; }
};

// Calls body with a bool as a type, so that the loop inside has no branch.
template <class Body>
GK_SHARED_FN void with_constant(bool value, const Body& body) {
  value ? body(std::true_type{}) : body(std::false_type{});
}

template <class T, class A = Wide<T>>
class RowTail {
 public:
  RowTail(const Tail<T>& tail, int64_t channels, int64_t clouds = 1)
      : tail_(tail), size_(clouds * channels), factors_(3 * size_) {
    for (int64_t first = 0; first < size_; first += channels) {
      for (int64_t c = 0; c < channels; ++c) {
        const Affine<A> affine = tail.affine(c, first);
        factors_[first + c] = affine.mean, factors_[size_ + first + c] = affine.scale;
        factors_[2 * size_ + first + c] = affine.shift;
      }
    }
  }

  // The channels count on from each cloud to the next.
  Affines<A> from(int64_t channel) const {
    const A* first = factors_.data() + channel;
    return {first, first + size_, first + 2 * size_};
  }

  // For `width` elements from `at` on, of which the first has this channel. `out` may be `in`.
  __attribute__((noinline)) void apply(const T* in, int64_t at, int64_t channel, int64_t width,
                                       T* out) const {
    const Tail<T> tail = tail_;
    const Affines<A> affines = from(channel);
    with_constant(tail.residual != nullptr, [=](auto adds) {
      GK_INDEPENDENT
      for (int64_t c = 0; c < width; ++c) {
        const A residual = adds ? widen(tail.residual[at + c]) : 0;
        out[at + c] = narrow<T>(tail.output(widen(in[at + c]), affines[c], adds, residual));
      }
    });
  }

 private:
  Tail<T> tail_;
  int64_t size_;
  std::vector<A> factors_;
};

}  // namespace gridkit
