// What a GPU's kernel needs before its first step, all in one launch: arrays of -1, an array that
// counts up, and lists from Python. Those travel as the launch's arguments.
#pragma once

#include "common/array.h"

namespace gridkit {

class Preparation {
 public:
  // Up to kFills of these two together. A null address is skipped.
  template <class Integer>
  void clear(Integer* address, int64_t count) {
    add({reinterpret_cast<int32_t*>(address), count * int64_t(sizeof(Integer) / 4), false});
  }
  void count_up(int32_t* address, int64_t count) { add({address, count, true}); }

  // Also copies the lists to `room`, one after another.
  void run(const Context& context, int32_t* room = nullptr, Ints first = {},
           Ints second = {}) const;

  static constexpr int kFills = 7;

  struct Fill {
    int32_t* words;
    int64_t count;
    bool counts_up;
  };

 private:
  void add(Fill fill) {
    if (fill.words != nullptr) fills_.push_back(fill);
  }

  std::vector<Fill> fills_;
};

}  // namespace gridkit
