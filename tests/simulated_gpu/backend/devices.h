// How many devices there are, and which device and streams each thread has made current.
#pragma once

#include <c10/core/Stream.h>
#include <dlfcn.h>

#include <atomic>
#include <map>

namespace simulated {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// The fake driver decides, so that torch and gridkit's probe read CUDA_VISIBLE_DEVICES alike.
inline int device_count() {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  static auto* ask = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  ask(&count);
  return count;
}

inline thread_local DeviceIndex current_index = 0;
inline thread_local std::map<DeviceIndex, c10::StreamId> current_stream_ids;

inline Device gpu(DeviceIndex index) {
  TORCH_CHECK(index < device_count(), "CUDA error: invalid device ordinal (simulated)");
  return Device(c10::kCUDA, index < 0 ? current_index : index);
}

inline Device current_gpu() { return Device(c10::kCUDA, current_index); }

inline Stream current_stream(Device device) {
  device = gpu(device.index());
  return Stream(Stream::UNSAFE, device, current_stream_ids[device.index()]);
}

// A stream's id is also its handle. As in CUDA, each device's default stream is 0.
inline Stream default_stream(Device device) {
  return Stream(Stream::UNSAFE, gpu(device.index()), 0);
}

inline Stream new_stream(Device device) {
  static std::atomic<c10::StreamId> last{0};
  return Stream(Stream::UNSAFE, gpu(device.index()), ++last);
}

}  // namespace simulated
