// How a normalisation cuts its rows into runs, each of which it sums apart.
#pragma once

#include "common/array.h"

namespace gridkit {

// With the result of group_rows, each segment is a cloud with runs and statistics of its own.
// Otherwise all rows are one cloud. Whatever the arrays hold, every run and row that this names
// exists.
struct Runs {
  const int32_t* entries;
  const int64_t* starts;
  int64_t rows, clouds, length;

  Runs(In features, In entries, In starts, int64_t length)
      : entries(entries.data<int32_t>()),
        starts(starts.data<int64_t>()),
        rows(features.shape[0]),
        clouds(starts.given() ? starts.size() - 1 : 1),
        length(length) {
    require(starts.given() ? clouds > 0 && entries.has_shape({rows}) : !entries.given(),
            "an entry for each row and the starts of their clouds, or neither");
  }

  struct Cloud {
    int64_t first_run, begin, rows, length;

    GK_SHARED_FN int64_t runs() const { return ceil_div(rows, length); }
    GK_SHARED_FN int64_t rows_in(int64_t own_run) const {
      return larger<int64_t>(0, smaller(length, rows - own_run * length));
    }
  };

  struct Run {
    int64_t cloud, begin;  // Its first position among the entries.
    int rows;              // The last run of a cloud may have none.
  };

  int64_t count() const {
    return starts != nullptr ? clouds + rows / length : ceil_div(rows, length);
  }

  GK_SHARED_FN Cloud cloud(int64_t number) const {
    if (starts == nullptr) return {0, 0, rows, length};
    const int64_t begin = start(number);
    return {number + begin / length, begin, larger<int64_t>(0, start(number + 1) - begin), length};
  }

  GK_SHARED_FN Run operator[](int64_t run) const {
    int64_t low = 0;
    for (int64_t high = clouds - 1; low < high;) {
      const int64_t middle = (low + high + 1) / 2;
      start(middle) < (run - middle + 1)* length ? low = middle : high = middle - 1;
    }
    const Cloud found = cloud(low);
    const int64_t own = larger<int64_t>(0, run - found.first_run);
    return {low, found.begin + own * length, int(found.rows_in(own))};
  }

  GK_SHARED_FN int64_t row(int64_t position) const {
    return entries != nullptr && is_index<int64_t>(entries[position], rows) ? entries[position]
                                                                            : position;
  }

 private:
  GK_SHARED_FN int64_t start(int64_t cloud) const {
    return smaller(larger<int64_t>(starts[cloud], 0), rows);
  }
};

}  // namespace gridkit
