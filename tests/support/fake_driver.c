// Stands in for libcuda.so.1 and libnvidia-ml.so.1. fake_driver.py describes its variables.
#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_DEVICES = 64, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { NO_BINARY_FOR_GPU = 209, UNSUPPORTED_PTX_VERSION = 222 };

static const char* setting(const char* name) { return getenv(name) ? getenv(name) : ""; }
static int installed(void) { return atoi(setting("FAKE_COUNT")); }

static int setting_of(const char* prefix, int gpu) {
  char name[32];
  snprintf(name, sizeof name, "%s_%d", prefix, gpu);
  return atoi(setting(name));
}

static int capability(int gpu) { return setting_of("FAKE_GPU", gpu); }

// A device is a whole GPU, which has slice 0, or one of a GPU's MIG slices, which count from 1.
static int device_of(int gpu, int slice) { return slice * 256 + gpu; }
static int gpu_of(int device) { return device % 256; }
static int slice_of(int device) { return device / 256; }

static void name_of(int device, char* name, int size) {
  const char* suffix = slice_of(device) ? " MIG 1g.10gb" : "";
  if (getenv("FAKE_NAME")) {
    snprintf(name, size, "%s", setting("FAKE_NAME"));
  } else {
    snprintf(name, size, "Fake [bold] GPU %d%s", capability(gpu_of(device)), suffix);
  }
}

// CUDA shows a divided GPU's slices in its place. Returns how many devices it wrote.
static int all_devices(int* devices) {
  int count = 0;
  for (int gpu = 0; gpu < installed() && count < MOST_DEVICES; ++gpu) {
    int slices = setting_of("FAKE_SLICES", gpu);
    if (slices == 0) devices[count++] = device_of(gpu, 0);
    for (int slice = 1; slice <= slices && count < MOST_DEVICES; ++slice) {
      devices[count++] = device_of(gpu, slice);
    }
  }
  return count;
}

// As in CUDA, the list ends at its first invalid entry, and a repeated entry hides everything.
static int visible_devices(int* devices) {
  const char* entry = getenv("CUDA_VISIBLE_DEVICES");
  if (!entry) return all_devices(devices);
  int all[MOST_DEVICES], taken[MOST_DEVICES] = {0};
  int total = all_devices(all), count = 0;
  while (entry) {
    char* end;
    long index = strtol(entry, &end, 10);
    if (end == entry || index < 0 || index >= total) break;
    if (taken[index]) return 0;
    taken[index] = 1;
    devices[count++] = all[index];
    while (isspace((unsigned char)*end)) ++end;
    entry = *end == ',' ? end + 1 : NULL;
  }
  return count;
}

static int visible(void) {
  int devices[MOST_DEVICES];
  return visible_devices(devices);
}

int cuInit(unsigned flags) {
  const char* fault = setting("FAKE_FAULT");
  if (strcmp(fault, "hang") == 0) sleep(600);
  if (strcmp(fault, "crash") == 0) raise(SIGSEGV);
  return atoi(fault) ? atoi(fault) : visible() ? 0 : NO_DEVICE;
}

int cuDriverGetVersion(int* version) { return *version = atoi(setting("FAKE_CUDA")), 0; }
int cuDeviceGetCount(int* count) { return *count = visible(), 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  int number = capability(gpu_of(device));
  return *value = attribute == 75 ? number / 10 : number % 10, 0;
}

#ifndef ESSENTIALS_ONLY
int cuDeviceGet(int* device, int index) {
  int devices[MOST_DEVICES];
  if (index < 0 || index >= visible_devices(devices)) return INVALID_DEVICE;
  return *device = devices[index], 0;
}

int cuDeviceGetName(char* name, int size, int device) { return name_of(device, name, size), 0; }

static int current_gpu;

int cuDevicePrimaryCtxRetain(long* context, int device) {
  return *context = gpu_of(device), atoi(setting("FAKE_CONTEXT_FAULT"));
}
int cuCtxSetCurrent(long context) { return current_gpu = context, 0; }

// As the driver does, it takes any entry of a fat binary that fits the GPU.
int cuModuleLoadData(long* module, const char* image) {
  const int gpu = capability(current_gpu), cuda = atoi(setting("FAKE_CUDA"));
  const char* entry = image + *(const short*)(image + 6);
  int status = NO_BINARY_FOR_GPU;
  for (const char* end = entry + *(const long*)(image + 8); entry < end;) {
    const int is_ptx = *(const short*)entry == 1, arch = *(const int*)(entry + 28);
    const int is_for_one_gpu = *(const long*)(entry + 40) & 0x100000;
    const int fits =
        is_for_one_gpu ? arch == gpu : arch <= gpu && (is_ptx || arch / 10 == gpu / 10);
    // PTX 8.x is of CUDA 12.x.
    const int writer = (*(const short*)(entry + 26) + 4) * 1000 + *(const short*)(entry + 24) * 10;
    if (fits && status) status = is_ptx && writer > cuda ? UNSUPPORTED_PTX_VERSION : 0;
    entry += *(const int*)(entry + 4) + *(const long*)(entry + 8);
  }
  return *module = 1, getenv("FAKE_LOAD") ? atoi(setting("FAKE_LOAD")) : status;
}
int cuModuleUnload(long module) { return 0; }

#ifndef BEFORE_CUDA_11_4
int cuModuleGetFunctionCount(unsigned* count, long module) { return *count = 2, 0; }
int cuModuleEnumerateFunctions(long* kernels, unsigned count, long module) {
  return kernels[0] = 1, kernels[1] = 2, 0;
}
int cuFuncLoad(long kernel) { return kernel == 2 ? atoi(setting("FAKE_SECOND_KERNEL")) : 0; }
#endif

// The first version gives a slice the identity of its GPU.
int cuDeviceGetUuid(char* uuid, int device) {
  memset(uuid, 0, 16);
  uuid[15] = gpu_of(device);
  return 0;
}

#ifndef BEFORE_CUDA_11_4
int cuDeviceGetUuid_v2(char* uuid, int device) {
  cuDeviceGetUuid(uuid, device);
  uuid[14] = slice_of(device);
  return 0;
}
#endif

// NVML lists whole GPUs only, and in the opposite order.
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = installed(), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) {
  return *handle = installed() - index, 0;
}
int nvmlDeviceGetName(long handle, char* name, unsigned size) {
  return name_of(handle - 1, name, size), 0;
}
int nvmlDeviceGetUUID(long handle, char* uuid, unsigned size) {
  return snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012lx", handle - 1), 0;
}
int nvmlDeviceGetCudaComputeCapability(long handle, int* major, int* minor) {
  return *major = capability(handle - 1) / 10, *minor = capability(handle - 1) % 10, 0;
}
int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  return snprintf(text, size, "999.1"), 0;
}
#endif
