// Enough of libcuda for Triton to load and launch a kernel. Nothing runs.
#include <stdint.h>

const void *loaded_image;
int launches;

int cuModuleLoadData(void **module, const void *image) {
  loaded_image = image;
  *module = &loaded_image;
  return 0;
}

int cuLaunchKernelEx(const void *config, void *function, void **params, void **extra) {
  launches += function == &loaded_image;
  return 0;
}

#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
GIVES(cuModuleGetFunction, void *, &loaded_image)
GIVES(cuCtxGetCurrent, void *, &launches)
GIVES(cuPointerGetAttribute, uint64_t, 256)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 48 << 10)
GIVES(cuFuncGetAttribute, int, 1024)
GIVES(cuDriverGetVersion, int, 13000)
