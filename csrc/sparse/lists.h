// The lists of input rows that a reduction walks, one for each output row.
#pragma once

#include "common/workspace.h"
#include "sparse/grouping.h"
#include "sparse/map.h"

namespace gridkit {

// One entry of a list: its input row or -1, and the number by which it finds its weight.
struct Term {
  int64_t source, entry;
};

struct Span {
  int64_t begin, end;
};

// One list for each column of a map. An entry is an offset.
struct Windows {
  Map map;

  GK_SHARED_FN int64_t count() const { return map.columns; }
  int64_t entries() const { return map.columns * map.offsets; }
  GK_SHARED_FN Span span(int64_t) const { return {0, map.offsets}; }
  GK_SHARED_FN Term term(int64_t list, int64_t at) const { return {map.source(at, list), at}; }
  GK_SHARED_FN int64_t target(int64_t list) const { return map.target(list); }
  GK_SHARED_FN int64_t divisor(int64_t, Span) const { return 1; }
};

// Where entries find their rows. Without `sources`, the first `each` read row 0, and so on.
struct SourceRows {
  const int64_t* sources;
  int64_t rows, each;

  SourceRows(In sources, In values, int64_t each)
      : sources(sources.data<int64_t>()), rows(values.shape[0]), each(each) {
    require(within<int64_t>(each, 1, 1 << 20), "1 to 2^20 entries for each row");
  }

  GK_SHARED_FN Term term(int64_t entry) const {
    const int64_t source = sources != nullptr ? sources[entry] : each == 1 ? entry : entry / each;
    return {is_index(source, rows) ? source : -1, entry};
  }
};

// Each output row has the next `each` entries.
struct Gathers {
  SourceRows from;
  int64_t lists;
  const int64_t* divisors;  // Optional, for each input row. A list takes that of its first entry.

  GK_SHARED_FN int64_t count() const { return lists; }
  GK_SHARED_FN int64_t entries() const { return lists * from.each; }
  GK_SHARED_FN Span span(int64_t list) const { return {list * from.each, (list + 1) * from.each}; }
  GK_SHARED_FN Term term(int64_t, int64_t at) const { return from.term(at); }
  GK_SHARED_FN int64_t target(int64_t list) const { return list; }

  GK_SHARED_FN int64_t divisor(int64_t, Span span) const {
    const int64_t source = divisors != nullptr ? from.term(span.begin).source : -1;
    return source < 0 ? 1 : divisors[source];
  }
};

// Each output row has the entries with its target. So that no thread walks a whole cloud, each 64
// entries of one segment are first reduced to a piece of level 1, each 64 of those to one of level
// 2, and so on. A segment then takes the largest pieces that it holds.
template <class A>
struct Segments {
  static constexpr int kShift = 6;

  Grouping grouping;
  SourceRows from;
  int64_t* sizes;  // If given, each result is a mean, and this gets its divisor.
  int64_t channels;
  int levels = 0;          // Whose pieces may be read.
  bool of_pieces = false;  // The lists are the next level's pieces, and not the segments.
  A* values = nullptr;     // [pieces of all levels, C], as are the rows that won.
  int32_t* rows = nullptr;

  // Below 16 pieces, a level would not be worth its launch.
  bool wants_another_level() const { return pieces(levels + 1) >= 16; }

  void reserve(Workspace& workspace, bool has_winners) {
    const int64_t room = grouping.total / ((1 << kShift) - 1) * channels;
    workspace.reserve(values, room);
    workspace.reserve(rows, has_winners ? room : 0);
  }

  GK_SHARED_FN int64_t count() const { return of_pieces ? pieces(levels + 1) : grouping.segments; }
  GK_SHARED_FN int64_t entries() const { return grouping.total; }
  GK_SHARED_FN Term term(int64_t, int64_t at) const { return from.term(grouping.entry_at(at)); }
  GK_SHARED_FN int64_t target(int64_t list) const { return list; }

  // A piece that no segment holds whole is empty.
  GK_SHARED_FN Span span(int64_t list) const {
    if (!of_pieces) {
      const int64_t begin = grouping.start(list);
      return {begin, grouping.end(list, begin)};
    }
    const int64_t begin = list * length(levels + 1), end = begin + length(levels + 1);
    const int64_t segment = grouping.segment_of(grouping.entry_at(begin));
    return {begin, segment == grouping.segment_of(grouping.entry_at(end - 1)) ? end : begin};
  }

  GK_SHARED_FN int64_t divisor(int64_t, Span span) const {
    return sizes != nullptr ? larger<int64_t>(span.end - span.begin, 1) : 1;
  }

  // Where the state of a piece lies in `values` and `rows`.
  GK_SHARED_FN int64_t place(int level, int64_t piece) const {
    for (int lower = 1; lower < level; ++lower) piece += pieces(lower);
    return piece * channels;
  }

  // Goes through a span in its order. It calls on_entries(span) for a stretch of single entries,
  // and on_pieces(place, count) for one of pieces.
  template <class OnEntries, class OnPieces>
  GK_SHARED_FN void walk(Span left, const OnEntries& on_entries, const OnPieces& on_pieces) const {
    while (left.begin < left.end) {
      int level = 0;
      while (level < levels && fits(level + 1, left)) ++level;
      int64_t stop = left.end & -length(level);
      const int64_t boundary = (left.begin | (length(level + 1) - 1)) + 1;
      if (level < levels && fits(level + 1, {boundary, left.end})) stop = boundary;
      if (level == 0) {
        on_entries(Span{left.begin, stop});
      } else {
        on_pieces(place(level, left.begin >> kShift * level),
                  (stop - left.begin) >> kShift * level);
      }
      left.begin = stop;
    }
  }

 private:
  static GK_SHARED_FN int64_t length(int level) { return int64_t(1) << kShift * level; }
  GK_SHARED_FN int64_t pieces(int level) const { return grouping.total >> kShift * level; }

  static GK_SHARED_FN bool fits(int level, Span span) {
    return (span.begin & (length(level) - 1)) == 0 && span.begin + length(level) <= span.end;
  }
};

template <class Lists>
constexpr bool kHasPieces = false;
template <class A>
constexpr bool kHasPieces<Segments<A>> = true;

}  // namespace gridkit
