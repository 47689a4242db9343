// A libcuda that prints the calls that load and launch a kernel, and runs nothing.
#include <cstdio>
#include <dlfcn.h>

struct Attribute {
    int id;
    alignas(8) int value[16];
};

struct Config {
    unsigned grid[3], block[3], shared_bytes;
    long stream;
    const Attribute *attributes;
    unsigned attribute_count;
};

constexpr int NOT_FOUND = 500, ILLEGAL_ADDRESS = 700;
static long context = 7;

extern "C" {
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuCtxGetCurrent(long *current) { return *current = context, 0; }
int cuCtxSetCurrent(long current) { return context = current, 0; }
int cuFuncGetAttribute(int *value, int attribute, long) { return *value = 16 * attribute, 0; }

int cuModuleLoadData(long *module, const char *image) {
    dprintf(1, "load %s in %ld\n", image, context);
    return *module = 11, 0;
}

int cuModuleGetFunction(long *function, long module, const char *name) {
    dprintf(1, "find %s in %ld\n", name, module);
    return *function = 22, 0;
}

int cuFuncSetAttribute(long function, int attribute, int value) {
    dprintf(1, "set attribute %d of %ld to %d\n", attribute, function, value);
    return 0;
}

// For a kernel of an int and a long. It fails on 700 blocks.
int cuLaunchKernelEx(const Config *it, long function, void **parameters, void **) {
    dprintf(1, "launch %ld in %ld: %ux%ux%u of %ux%ux%u, %u bytes, on %lx, with %x %lx", function,
            context, it->grid[0], it->grid[1], it->grid[2], it->block[0], it->block[1],
            it->block[2], it->shared_bytes, it->stream, *static_cast<int *>(parameters[0]),
            *static_cast<long *>(parameters[1]));
    for (unsigned i = 0; i < it->attribute_count; i++)
        dprintf(1, ", attribute %d = %d", it->attributes[i].id, it->attributes[i].value[0]);
    dprintf(1, "\n");
    return it->grid[0] == ILLEGAL_ADDRESS ? ILLEGAL_ADDRESS : 0;
}

int cuGetProcAddress_v2(const char *name, void **function) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return *function ? 0 : NOT_FOUND;
}
}
