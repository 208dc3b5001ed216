// Stands in for libcuda.so.1 and libnvidia-ml.so.1. fake_driver.py sets its variables.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char* setting(const char* name) { return getenv(name) ? getenv(name) : ""; }
static int installed(void) { return atoi(setting("FAKE_COUNT")); }

static int capability(int gpu) {
  char name[32];
  snprintf(name, sizeof name, "FAKE_GPU_%d", gpu);
  return atoi(setting(name));
}

static void name_of(int gpu, char* name, int size) {
  snprintf(name, size, "Fake [bold] GPU %d", capability(gpu));
}

// Takes CUDA_VISIBLE_DEVICES as one index or none.
static int visible(void) {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  return list ? *list != 0 : installed();
}

int cuInit(unsigned flags) {
  const char* fault = setting("FAKE_FAULT");
  if (strcmp(fault, "hang") == 0) sleep(600);
  if (strcmp(fault, "crash") == 0) raise(SIGSEGV);
  return atoi(fault) ? atoi(fault) : visible() ? 0 : 100;
}

int cuDriverGetVersion(int* version) { return *version = atoi(setting("FAKE_CUDA")), 0; }
int cuDeviceGetCount(int* count) { return *count = visible(), 0; }

int cuDeviceGetAttribute(int* value, int attribute, int gpu) {
  return *value = attribute == 75 ? capability(gpu) / 10 : capability(gpu) % 10, 0;
}

#ifndef ESSENTIALS_ONLY
int cuDeviceGet(int* gpu, int index) {
  return *gpu = index + atoi(setting("CUDA_VISIBLE_DEVICES")), 0;
}

int cuDeviceGetName(char* name, int size, int gpu) { return name_of(gpu, name, size), 0; }
int cuDeviceGetUuid(char* uuid, int gpu) { return memset(uuid, 0, 16), uuid[15] = gpu, 0; }

// NVML lists the GPUs in the opposite order.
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
