#include <ATen/cuda/CUDAContext.h>

void scratch_work(THCState* state, int count) {
  THArgCheck(count > 0, 2, "expected a positive count, found %d", count);
  void* scratch = THCudaMalloc(state, THCRoundUp(count, 64) + THCCeilDiv(count, 64));
  THCudaCheck(cudaMemsetAsync(scratch, 0, count, THCState_getCurrentStream(state)));
  THCudaFree(state, scratch);
}

void products(THCState* state, float* a, double* d, at::Half* h, const float** in, float** out) {
  THCudaBlas_Sgemm(state, 'n', 't', 2, 2, 2, 1, a, 2, a, 2, 0, a, 2);
  THCudaBlas_Hgemm(state, 'n', 't', 2, 2, 2, at::Half(1), h, 2, h, 2, at::Half(0), h, 2);
  THCudaBlas_SgemmBatched(state, 'n', 'n', 2, 2, 2, 1, in, 2, in, 2, 0, out, 2, 3);
  THCudaBlas_DgemmStridedBatched(state, 'n', 'n', 2, 2, 2, 1, d, 2, 4, d, 2, 4, 0, d, 2, 4, 3);
  THCudaBlas_Dgemv(state, 't', 2, 2, 1, d, 2, d, 1, 0, d, 1);
  THCudaBlas_Sger(state, 2, 2, THCudaBlas_Sdot(state, 2, a, 1, a, 1), a, 1, a, 1, a, 2);
}
