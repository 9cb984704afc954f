/* A stand-in for libcuda.so.1: the calls that Triton makes to load and launch a kernel. Nothing is run. */
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>

/* Set from Python. It gets the grid, the block and the shared memory as seven numbers. */
void (*on_launch)(unsigned *sizes, void *stream, void *function, void **parameters);

static uintptr_t modules;

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

/* Of the answers, only the limit on shared memory is used. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = 48 * 1024;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)++modules;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

/* Host memory passes for the device's. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  unsigned sizes[] = {config->gridDimX,  config->gridDimY,  config->gridDimZ,      config->blockDimX,
                      config->blockDimY, config->blockDimZ, config->sharedMemBytes};
  if (on_launch)
    on_launch(sizes, config->hStream, function, parameters);
  return CUDA_SUCCESS;
}

/* Triton links against these too, but a launch must not need them. */
#define NEVER_CALLED(name) \
  void never_##name(void) __asm__(#name); \
  void never_##name(void) { abort(); }

NEVER_CALLED(cuCtxGetDevice)
NEVER_CALLED(cuCtxGetLimit)
NEVER_CALLED(cuCtxSetCurrent)
NEVER_CALLED(cuCtxSetLimit)
NEVER_CALLED(cuDevicePrimaryCtxRetain)
NEVER_CALLED(cuDriverGetVersion)
NEVER_CALLED(cuFuncSetAttribute)
NEVER_CALLED(cuFuncSetCacheConfig)
NEVER_CALLED(cuGetErrorString)
NEVER_CALLED(cuStreamIsCapturing)
