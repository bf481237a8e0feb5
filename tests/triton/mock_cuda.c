// Enough of libcuda for Triton to load and launch a kernel. Nothing runs.
#include <stdint.h>

const void *loaded_image;
int launches;
void (*on_launch)(void **params);

int cuModuleLoadData(void **module, const void *image) {
  loaded_image = image;
  *module = &loaded_image;
  return 0;
}

int cuLaunchKernelEx(const void *config, void *function, void **params, void **extra) {
  launches += function == &loaded_image;
  if (on_launch) on_launch(params);
  return 0;
}

// The map is what it was made from, which for rank 3 is nine numbers.
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address,
                           const uint64_t *shape, const uint64_t *strides, const uint32_t *box) {
  *map++ = address;
  for (uint32_t i = 0; i < rank; i++) *map++ = shape[i];
  for (uint32_t i = 0; i + 1 < rank; i++) *map++ = strides[i];
  for (uint32_t i = 0; i < rank; i++) *map++ = box[i];
  return 0;
}

int cuFuncSetCacheConfig() { return 0; }
int cuFuncSetAttribute() { return 0; }

#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
GIVES(cuModuleGetFunction, void *, &loaded_image)
GIVES(cuCtxGetCurrent, void *, &launches)
GIVES(cuPointerGetAttribute, uint64_t, 256)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 227 << 10)
GIVES(cuFuncGetAttribute, int, 1024)
GIVES(cuDriverGetVersion, int, 13000)
