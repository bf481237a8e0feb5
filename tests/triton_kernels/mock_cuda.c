// Enough of libcuda for Triton to load and launch a kernel. Nothing runs.
#include <stdint.h>

const void *loaded_image;
int launches;
uint32_t launched_grid[3];
void *launched_stream;
int (*on_load)(void);  // gives the load's error code
void (*on_launch)(void **params);

typedef struct {
  uint32_t grid[3], block[3], shared_memory;
  void *stream;
} LaunchConfig;

int cuModuleLoadData(void **module, const void *image) {
  loaded_image = image;
  *module = &loaded_image;
  return on_load ? on_load() : 0;
}

int cuLaunchKernelEx(const LaunchConfig *config, void *function, void **params, void **extra) {
  launches += function == &loaded_image;
  for (int i = 0; i < 3; i++) launched_grid[i] = config->grid[i];
  launched_stream = config->stream;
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

int cuPointerGetAttribute(uint64_t *result, int attribute, uint64_t address) {
  *result = address;
  return 0;
}

int cuGetErrorString(int code, const char **text) {
  *text = code == 2 ? "out of memory" : "unknown error";
  return 0;
}

int cuModuleUnload() { return 0; }
int cuFuncSetCacheConfig() { return 0; }
int cuFuncSetAttribute() { return 0; }

#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
GIVES(cuModuleGetFunction, void *, &loaded_image)
GIVES(cuCtxGetCurrent, void *, &launches)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 227 << 10)
GIVES(cuFuncGetAttribute, int, 1024)
GIVES(cuDriverGetVersion, int, 13000)
