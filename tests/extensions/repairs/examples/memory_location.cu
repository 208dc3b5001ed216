void move_to(int device, float* data, cudaStream_t stream) {
  cudaMemAdvise(data, 64, cudaMemAdviseSetPreferredLocation, device);
  cudaMemPrefetchAsync(data, 64, device, stream);
}
