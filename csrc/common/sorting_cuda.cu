// The only file that includes CUB, which takes seconds to compile.
#define NVTX_DISABLE

#include <cub/device/device_radix_sort.cuh>

#include "common/device.h"
#include "common/sorting.h"

namespace gridkit {
namespace {

// Without `scratch`, CUB only says how many bytes it needs. Returns the half that has the result.
int sort_pairs(const Context& context, void* scratch, size_t& bytes, uint64_t* const keys[2],
               int32_t* const values[2], int current, int32_t count, int bits) {
  cub::DoubleBuffer<uint64_t> both_keys(keys[current], keys[1 - current]);
  cub::DoubleBuffer<int32_t> both_values(values[current], values[1 - current]);
  select_device(context);
  check(cub::DeviceRadixSort::SortPairsDescending(scratch, bytes, both_keys, both_values, count, 0,
                                                  bits, static_cast<cudaStream_t>(context.stream)),
        "sorting");
  return both_keys.Current() == keys[0] ? 0 : 1;
}

}  // namespace

size_t Sorting::scratch_bytes(const Context& context) {
  size_t bytes = 0;
  sort_pairs(context, nullptr, bytes, keys_, values_, current_, count_, bits_);
  return larger<size_t>(bytes, 1);
}

void Sorting::sort(const Context& context) {
  if (count_ < 2) return;
  current_ = sort_pairs(context, scratch_, scratch_bytes_, keys_, values_, current_, count_, bits_);
}

}  // namespace gridkit
