// Stands in for CUDA under the DSL's host code, and shows a test what that code would launch.

static const void* loaded;

extern "C" {
void (*on_launch)(const void* binary, void** arguments, unsigned ctas);

int cuda_dialect_init_library_once(void*, int (*init)(void**)) {
  void* library;
  return init(&library);
}
int _cudaLibraryLoadData(void*, const void* binary) { return loaded = binary, 0; }
// A launch configuration starts with the grid's size.
int _cudaLaunchKernelEx(unsigned* config, void*, void** arguments) {
  return on_launch(loaded, arguments, *config), 0;
}
int _cudaGetDevice(int* device) { return *device = 0; }
// Sets every bit of the map's second word, and leaves the dimensions after it.
int _cuTensorMapEncodeTiled(long* map, int, unsigned rank, void*, const long* dimensions) {
  map[1] = -1;
  for (unsigned i = 0; i < rank; ++i) map[2 + i] = dimensions[i];
  return 0;
}

#define IGNORED(name) int name() { return 0; }
IGNORED(CuteDSLRT_TVMFFISetRaisedCudaError)
IGNORED(_cuKernelGetAttribute)
IGNORED(_cudaDeviceGetAttribute)
IGNORED(_cudaFuncSetAttribute)
IGNORED(_cudaKernelSetAttributeForDevice)
IGNORED(_cudaLibraryGetKernel)
IGNORED(_cudaSetDevice)
IGNORED(cuda_dialect_assert_success)
IGNORED(cuda_dialect_unload_library_once)
}
