// The twin of CUB's sort. It keeps CUB's protocol, and makes as many launches as CUB does on 9.0.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "../twin.h"

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* other) : halves{current, other} {}
  T* Current() const { return halves[selector]; }

  T* halves[2];
  int selector = 0;
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairsDescending(void* scratch, size_t& bytes, DoubleBuffer<Key>& keys,
                                         DoubleBuffer<Value>& values, int count, int first_bit,
                                         int end_bit, cudaStream_t stream) {
    // One block sorts a short list. Otherwise there is a memset and a pass for each 8 bits, after a
    // count of the digits that takes four launches.
    const int passes = count <= 2304 ? 1 : (end_bit - first_bit + 7) / 8;
    const int launches = count <= 2304 ? 1 : 4 + 2 * passes;
    return twin(scratch, bytes, count, launches, stream, [&] {
      const std::vector<Key> given_keys(keys.Current(), keys.Current() + count);
      const std::vector<Value> given_values(values.Current(), values.Current() + count);
      const auto digits = [&](int at) {
        return given_keys[at] << (64 - end_bit) >> (64 - end_bit + first_bit);
      };
      std::vector<int> order(count);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(),
                       [&](int a, int b) { return digits(a) > digits(b); });
      // Neither half keeps what it held.
      for (int half : {0, 1}) std::fill_n(keys.halves[half], count, Key(-1));
      for (int half : {0, 1}) std::fill_n(values.halves[half], count, Value(-1));
      keys.selector = values.selector = (keys.selector + passes) % 2;
      for (int at = 0; at < count; ++at) {
        keys.Current()[at] = given_keys[order[at]], values.Current()[at] = given_values[order[at]];
      }
    });
  }
};

}  // namespace cub
