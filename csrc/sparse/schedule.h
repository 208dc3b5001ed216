// A map on its way to its outputs, which may put its columns in the order that suits a GPU.
#pragma once

#include "common/sorting.h"
#include "sparse/map.h"

namespace gridkit {

// Allocate the workspace, write the entries in the order of the rows, and finish.
class NewMap {
 public:
  NewMap(const Context& context, Workspace& workspace, bool sorts, Out table, Out order);
  NewMap(const NewMap&) = delete;  // The workspace knows where its members are.

  const Array& table() const { return table_; }
  int32_t* entries() const { return sorts_ ? unsorted_ : table_.data<int32_t>(); }
  // Null, or an order that the caller must fill with 0, 1, 2 and so on.
  int32_t* plain_order() const { return sorts_ ? nullptr : order_; }

  void finish(const Context& context);

 private:
  Array table_;
  int32_t *order_, *unsorted_ = nullptr;
  bool sorts_;
  Sorting columns_, tiles_;
};

}  // namespace gridkit
