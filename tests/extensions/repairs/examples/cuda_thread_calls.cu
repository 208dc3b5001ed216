void finish() {
  size_t limit;
  cudaFuncCache preference;
  cudaThreadGetLimit(&limit, cudaLimitStackSize);
  cudaThreadSetLimit(cudaLimitStackSize, limit);
  cudaThreadGetCacheConfig(&preference);
  cudaThreadSetCacheConfig(preference);
  cudaThreadSynchronize();
  cudaThreadExit();
}
