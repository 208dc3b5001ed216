// The CUDA runtime calls, over host memory. Tests steer them through the environment:
//   GRIDKIT_EMULATOR_ARCH   the GPU, and what the kernels claim to be compiled for (80)
//   GRIDKIT_EMULATOR_SEED   the order in which threads run
//   GRIDKIT_EMULATOR_ADDS   late: atomic additions land as late as CUDA allows
//   GRIDKIT_EMULATOR_FAULT  a CUDA error's number, or idle, wrong, hang or crash
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "emulator.h"

namespace {

constexpr cudaError_t kInvalidValue = 1, kNoMemory = 2, kInvalidConfiguration = 9;
constexpr cudaError_t kInvalidDevice = 101, kIllegalAddress = 700;
constexpr int kDevices = 2, kProcessors = 1;

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
bool kernel_faulted = false;
int64_t launches = 0;

// Is told the device and the stream of each kernel and each memset.
using Observer = void (*)(int device, cudaStream_t stream);
Observer observer = [](int, cudaStream_t) {};

std::string setting(const char* name) {
  const char* value = getenv(name);
  return value == nullptr ? "" : value;
}

std::string fault() { return setting("GRIDKIT_EMULATOR_FAULT"); }

int running_architecture = 0;

struct SharedBytes {
  int of_an_sm, of_a_block;
};

// From the table of technical specifications in the CUDA programming guide.
SharedBytes shared_bytes() {
  const int architecture = emulator::chosen_architecture();
  if (architecture < 70) return {64 << 10, 48 << 10};
  if (architecture < 75) return {96 << 10, 96 << 10};
  if (architecture == 75) return {64 << 10, 64 << 10};
  if (architecture == 80) return {164 << 10, 163 << 10};
  if (architecture == 90 || architecture == 100) return {228 << 10, 227 << 10};
  return {100 << 10, 99 << 10};
}

// The shared memory that each kernel has asked for, beyond the 48 KiB that all may use.
thread_local std::map<std::pair<int, const void*>, size_t> granted;  // On each model of GPU.

// As on a GPU, an illegal access shows only later, and then in every call.
cudaError_t sticky_error() {
  kernel_faulted &= atoi(fault().c_str()) == kIllegalAddress;
  return kernel_faulted ? kIllegalAddress : cudaSuccess;
}

cudaError_t refusal(const emulator::Launch& launch) {
  const dim3 grid = launch.grid, block = launch.block;
  const uint64_t threads = uint64_t(block.x) * block.y * block.z;
  if (threads == 0 || threads > 1024 || block.z > 64) return kInvalidConfiguration;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return kInvalidConfiguration;
  if (grid.x > 0x7fffffff || grid.y > 65535 || grid.z > 65535) return kInvalidConfiguration;
  const size_t most = std::max<size_t>(granted[{running_architecture, launch.kernel}], 48 << 10);
  return launch.shared_bytes > most ? kInvalidValue : sticky_error();
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int64_t emulator_launches() { return launches; }

extern "C" __attribute__((visibility("default"))) void emulator_observe(Observer function) {
  observer = function;
}

void emulator::submit(const Launch& launch) {
  observer(current_device, launch.stream);
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  const std::string planted = fault();
  const cudaError_t code = atoi(planted.c_str());
  ++launches;
  running_architecture = chosen_architecture();
  if (planted == "crash") raise(SIGSEGV);
  if (planted == "hang") sleep(600);
  if (const cudaError_t refused = refusal(launch)) {
    last_error = refused;
  } else if (code == kIllegalAddress) {
    kernel_faulted = true;
  } else if (code != cudaSuccess) {
    last_error = code;
  } else if (planted != "idle") {
    const uint64_t seed = atoll(setting("GRIDKIT_EMULATOR_SEED").c_str());
    run(launch, {seed, setting("GRIDKIT_EMULATOR_ADDS") == "late"});
  }
}

int emulator::chosen_architecture() {
  const std::string architecture = setting("GRIDKIT_EMULATOR_ARCH");
  return architecture.empty() ? 80 : atoi(architecture.c_str());
}

int emulator::architecture() { return running_architecture; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {0};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  if (bytes > shared_bytes().of_a_block) return kInvalidValue;
  granted[{emulator::chosen_architecture(), kernel}] = bytes;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return kInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = kProcessors; break;
    case cudaDevAttrComputeCapabilityMajor: *value = emulator::chosen_architecture() / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = emulator::chosen_architecture() % 10; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = shared_bytes().of_an_sm; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = shared_bytes().of_a_block; break;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return sticky_error(); }

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return posix_memalign(address, 256, bytes) == 0 ? sticky_error() : kNoMemory;
}

cudaError_t cudaFree(void* address) {
  free(address);
  return sticky_error();
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  memcpy(to, from, bytes);
  if (kind == cudaMemcpyDeviceToHost && bytes > 0 && fault() == "wrong") {
    static_cast<unsigned char*>(to)[bytes - 1] ^= 0x40;
  }
  return sticky_error();
}

cudaError_t cudaMemsetAsync(void* address, int byte, size_t count, cudaStream_t stream) {
  observer(current_device, stream);
  memset(address, byte, count);
  return sticky_error();
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case kInvalidValue: return "invalid argument";
    case kInvalidConfiguration: return "invalid configuration argument";
    case 98: return "invalid device function";
    case 209: return "no kernel image is available for execution on the device";
    case 222: return "the provided PTX was compiled with an unsupported toolchain.";
    case kIllegalAddress: return "an illegal memory access was encountered";
    default: return "unknown error";
  }
}
