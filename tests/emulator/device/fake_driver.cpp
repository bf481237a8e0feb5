// Stands in for CUDA under the DSL's host code, and shows a test what that code would launch.

static const void* loaded;

extern "C" {
void (*on_launch)(const void* binary, void** arguments);

int cuda_dialect_init_library_once(void*, int (*init)(void**)) {
  void* library;
  return init(&library);
}
int _cudaLibraryLoadData(void*, const void* binary) { return loaded = binary, 0; }
int _cudaLaunchKernelEx(void*, void*, void** arguments) { return on_launch(loaded, arguments), 0; }
int _cudaGetDevice(int* device) { return *device = 0; }

#define IGNORED(name) int name() { return 0; }
IGNORED(CuteDSLRT_TVMFFISetRaisedCudaError)
IGNORED(_cuKernelGetAttribute)
IGNORED(_cuTensorMapEncodeTiled)
IGNORED(_cudaDeviceGetAttribute)
IGNORED(_cudaFuncSetAttribute)
IGNORED(_cudaKernelSetAttributeForDevice)
IGNORED(_cudaLibraryGetKernel)
IGNORED(_cudaSetDevice)
IGNORED(cuda_dialect_assert_success)
IGNORED(cuda_dialect_unload_library_once)
}
