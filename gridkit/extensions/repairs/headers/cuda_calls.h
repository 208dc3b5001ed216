// What CUDA 13 removed from its runtime.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>

namespace gridkit_compat {

// A field that cudaDeviceProp has lost, from the device that `properties` describes.
inline int attribute(const cudaDeviceProp& properties, cudaDeviceAttr which) {
  int count = 0, value = 0;
  cudaGetDeviceCount(&count);
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp other;
    if (cudaGetDeviceProperties(&other, device) == cudaSuccess &&
        std::memcmp(&other.uuid, &properties.uuid, sizeof(other.uuid)) == 0 &&
        cudaDeviceGetAttribute(&value, which, device) == cudaSuccess) {
      return value;
    }
  }
  throw std::runtime_error("this cudaDeviceProp describes none of the visible devices");
}

#if CUDART_VERSION >= 13000
inline cudaMemLocation location(int device) {
  cudaMemLocation place{};
  place.type = device == cudaCpuDeviceId ? cudaMemLocationTypeHost : cudaMemLocationTypeDevice;
  place.id = device == cudaCpuDeviceId ? 0 : device;
  return place;
}
#endif

}  // namespace gridkit_compat

#if CUDART_VERSION >= 13000
inline cudaError_t cudaMemAdvise(const void* data, size_t bytes, cudaMemoryAdvise advice,
                                 int device) {
  return cudaMemAdvise(data, bytes, advice, gridkit_compat::location(device));
}

inline cudaError_t cudaMemPrefetchAsync(const void* data, size_t bytes, int device,
                                        cudaStream_t stream = nullptr) {
  return cudaMemPrefetchAsync(data, bytes, gridkit_compat::location(device), 0, stream);
}
#endif
