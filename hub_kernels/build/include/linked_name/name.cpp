// Puts the build's id in place of the stand-in with which its binding was compiled. The id changes with every edit of
// the kernel, and only this file has to be compiled again.
#include <stdint.h>

extern "C" {

const char* hub_kernels_namespace(const char* name) {
  return __builtin_strcmp(name, HUB_KERNELS_STAND_IN) ? name : HUB_KERNELS_ID;
}

// The linker's --wrap leads the registrations of the stable ABI through here.
int32_t __real_aoti_torch_library_init_def(const char*, const char*, uint32_t, void*);
int32_t __real_aoti_torch_library_init_fragment(const char*, const char*, uint32_t, void*);
int32_t __real_aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t, void*);

int32_t __wrap_aoti_torch_library_init_def(const char* name, const char* file, uint32_t line, void* out) {
  return __real_aoti_torch_library_init_def(hub_kernels_namespace(name), file, line, out);
}

int32_t __wrap_aoti_torch_library_init_fragment(const char* name, const char* file, uint32_t line, void* out) {
  return __real_aoti_torch_library_init_fragment(hub_kernels_namespace(name), file, line, out);
}

int32_t __wrap_aoti_torch_library_init_impl(const char* name, const char* key, const char* file, uint32_t line,
                                            void* out) {
  return __real_aoti_torch_library_init_impl(hub_kernels_namespace(name), key, file, line, out);
}
}
