#include "runtime/cuda/driver.h"

#include <dlfcn.h>

#include "base/library.h"
#include "runtime/ranks/ranks.h"

bool driver_succeeded(const Driver *driver, unsigned result, const char *what) {
    if (!result) return true;
    const char *text = NULL;
    if (driver->api.error_string(result, &text) || !text) text = "unknown error";
    return FAIL_ENVIRONMENT(driver->error, "the CUDA driver failed in %s: %s (error %u)", what, text, result);
}

static bool is_new_enough(const Driver *driver, int needed, const char *by, Error *error) {
    return driver->version >= needed ||
           FAIL_ENVIRONMENT(
               error,
               "the NVIDIA driver is too old: it supports CUDA %d.%d, but %s CUDA %d; update the driver",
               driver->version / 1000, driver->version % 1000 / 10, by, needed / 1000);
}

bool driver_supports(const Driver *driver, int64_t toolkit, Error *error) {
    if (is_new_enough(driver, (int)toolkit * 1000, "the kernels are compiled by", error)) return true;
    error_append(error, ", or set CUDA_HOME to a toolkit %d and compile again", driver->version / 1000);
    return false;
}

// The version comes first, so that an old driver is called old and not incomplete.
static bool load_driver(Driver *driver, Error *error) {
    DriverApi *api = &driver->api;
    const LibraryFunction version = {"cuDriverGetVersion", &api->version},
                          all[] = {DRIVER_FUNCTIONS(AS_LIBRARY_FUNCTION)},
                          newer[] = {NEWER_DRIVER_FUNCTIONS(AS_LIBRARY_FUNCTION)},
                          older = {"cuEventElapsedTime", &api->elapsed_time};
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return FAIL_ENVIRONMENT(error, "there is no NVIDIA driver: %s", dlerror());
    if (find_functions(library, &version, 1) || api->version(&driver->version))
        return FAIL_ENVIRONMENT(error, "there is no NVIDIA driver: libcuda.so.1 is only a stub");
    driver->has_gpu = true;
    if (!is_new_enough(driver, OLDEST_DRIVER, "tpcc needs", error)) return false;
    const char *missing = find_functions(library, all, COUNT_OF(all));
    if (!missing && find_functions(library, newer, COUNT_OF(newer)))
        missing = find_functions(library, &older, 1);
    return !missing || FAIL_ENVIRONMENT(error, "the NVIDIA driver lacks %s; update it", missing);
}

// By local rank, unless the launcher shows each rank only its own.
static bool pick_gpu(Driver *driver) {
    Task task = find_task();
    if (!DRIVER_CALL(driver, device_count, &driver->gpus)) return false;
    if (driver->gpus > 1 && task.local_rank >= driver->gpus)
        return FAIL_ENVIRONMENT(driver->error, "this host has %d GPUs, but more ranks; two cannot share one",
                                driver->gpus);
    return DRIVER_CALL(driver, get_device, &driver->gpu, driver->gpus > 1 ? task.local_rank : 0);
}

bool driver_open(Driver *driver, Error *error) {
    *driver = (Driver){.error = error};
    if (!load_driver(driver, error)) return false;
    unsigned result = driver->api.init(0);
    driver->has_gpu = result != GPU_NO_DEVICE && result != GPU_STUB_LIBRARY;
    if (!driver->has_gpu)
        return FAIL_ENVIRONMENT(error,
                                "the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    int major, minor;
    if (!driver_succeeded(driver, result, "init") || !pick_gpu(driver) ||
        !DRIVER_CALL(driver, device_name, driver->name, sizeof driver->name, driver->gpu) ||
        !DRIVER_CALL(driver, device_attribute, &major, GPU_MAJOR, driver->gpu) ||
        !DRIVER_CALL(driver, device_attribute, &minor, GPU_MINOR, driver->gpu))
        return false;
    driver->sm = 10 * major + minor;
    return driver->sm >= OLDEST_SM ||
           FAIL_ENVIRONMENT(error,
                            "the GPU is not supported: %s is sm_%d, and tpcc needs sm_%d (Ampere) or later",
                            driver->name, driver->sm, OLDEST_SM);
}
