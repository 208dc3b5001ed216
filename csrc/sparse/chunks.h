// The CUDA convolutions move their operands in aligned chunks of 16 bytes. Rows that do not consist
// of such chunks are first copied, with zeros at their ends.
#pragma once

#include "common/chunk.h"
#include "common/tensor_cores.h"
#include "sparse/conv.h"

namespace gridkit {

template <class T>
unsigned stride_bytes(int64_t elements) {
  require(within<int64_t>(elements, 0, UINT32_MAX / sizeof(T)),
          "less than 4 GiB in a row of features and in the weights of an offset");
  return unsigned(elements * sizeof(T));
}

// The address `count` strides further on. It may lie outside the tensor, as for a row of -1, and is
// then never read. Unsigned factors take one instruction, where signed ones can take four.
template <class T>
__device__ __forceinline__ const T* advanced(const T* from, unsigned count, unsigned stride_bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(from) +
                                    uint64_t(count) * stride_bytes);
}

// Copies one chunk of a tensor [K, rows, groups * length] into [K, rows, groups * padded].
template <class T>
struct PadChunk {
  const T* from;
  WeightStrides strides;
  int64_t rows;
  int groups, length, padded;
  T* to;

  __device__ void operator()(int64_t chunk) const {
    const int64_t run = chunk * kChunk<T> / padded, row = run / groups;
    const int first = int(chunk * kChunk<T> % padded);
    const T* source = from + row / rows * strides.offset + row % rows * strides.depth +
                      (run % groups * length + first) * strides.column;
    Chunk<T> values;
#pragma unroll
    for (int e = 0; e < kChunk<T>; ++e) {
      values.at[e] = first + e < length ? source[e * strides.column] : T{};
    }
    reinterpret_cast<Chunk<T>*>(to)[chunk] = values;
  }
};

// A matrix [N, groups * length] of features or of gradients.
template <class T>
struct ChunkedRows {
  const T* data;
  int group_stride;
  unsigned row_bytes;

  // The elements of the copy that these rows need, or 0.
  static int64_t padding(In rows, int groups) {
    const int length = int(rows.shape[1] / groups);
    return is_chunked(rows.data<T>(), length) ? 0
                                              : rows.shape[0] * groups * whole_chunks<T>(length);
  }

  // If there is room for a copy, this starts it.
  ChunkedRows(const Context& context, In rows, int groups, T* padded) {
    const int length = int(rows.shape[1] / groups);
    data = padded != nullptr ? padded : rows.data<T>();
    group_stride = whole_chunks<T>(length);
    row_bytes = stride_bytes<T>(int64_t(group_stride) * groups);
    const PadChunk<T> pad{rows.data<T>(), {0, rows.shape[1], 1}, rows.shape[0], groups,
                          length,         group_stride,          padded};
    for_each(context, padding(rows, groups) / kChunk<T>, pad);
  }

  // Where a channel of a group lies in the first row.
  __device__ const T* channel(int group, int channel) const {
    return data + group * group_stride + channel;
  }

  // The same place in another row. Unless the stride is kept, nvcc widens it before the loop.
  __device__ const T* in_row(const T* place, int32_t row) const {
    return advanced(place, row, kept(row_bytes));
  }

  __device__ Chunk<T> chunk(int32_t row, int channel) const {
    return Chunk<T>::read(in_row(data + channel, row));
  }
};

// A convolution's weight, in chunks along the input channels if it is transposed, and else along
// the output channels.
template <class T>
struct ChunkedWeight {
  const T* data;
  int group_stride;
  unsigned offset_bytes, depth_bytes, column_bytes;
  int first_offset = 0, offset_step = 1;  // Offset k has matrix first_offset + k * offset_step.
  bool transposed;

  // The elements of the copy that this weight needs, or 0.
  static int64_t padding(const Conv<T>& op) {
    const Channels channels = op.channels;
    const int64_t across = op.is_transposed() ? op.strides.column : op.strides.depth;
    const bool fits = is_chunked(op.weight, op.is_transposed() ? channels.in : channels.out) &&
                      (op.strides.offset | across) % kChunk<T> == 0;
    return fits ? 0 : op.map.offsets * channels.all_in() * whole_chunks<T>(channels.out);
  }

  // If there is room for a copy, this starts it.
  ChunkedWeight(const Context& context, const Conv<T>& op, T* padded)
      : data(op.weight), group_stride(op.channels.out), transposed(op.is_transposed()) {
    const int in = op.channels.in, out = op.channels.out, groups = op.channels.groups;
    WeightStrides strides = op.strides;
    if (padded != nullptr) {
      data = padded, group_stride = whole_chunks<T>(out), transposed = false;
      const int64_t width = int64_t(group_stride) * groups;
      strides = {in * width, width, 1};
    }
    if (strides.offset < 0) {
      first_offset = op.map.offsets - 1, offset_step = -1;
      data += first_offset * strides.offset;
    }
    offset_bytes = stride_bytes<T>(std::abs(strides.offset));
    depth_bytes = stride_bytes<T>(strides.depth);
    column_bytes = stride_bytes<T>(strides.column);
    const PadChunk<T> pad{op.weight, op.strides, in, groups, out, group_stride, padded};
    for_each(context, padding(op) / kChunk<T>, pad);
  }
};

}  // namespace gridkit
