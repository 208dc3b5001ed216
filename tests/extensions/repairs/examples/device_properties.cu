int speed(const cudaDeviceProp& gpu) { return gpu.clockRate + gpu.memoryClockRate; }

bool is_free(const cudaDeviceProp* gpu) {
  return gpu->computeMode == cudaComputeModeDefault && !gpu->kernelExecTimeoutEnabled &&
         gpu->deviceOverlap && gpu->maxTexture1DLinear && gpu->singleToDoublePrecisionPerfRatio;
}
