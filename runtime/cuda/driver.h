// NVIDIA's driver and this process's GPU.
#pragma once

#include "base/error.h"
#include "runtime/cuda/api.h"

enum { OLDEST_DRIVER = 12000, OLDEST_SM = 80 };

typedef struct {
    DriverApi api;
    bool has_gpu; // set even if it turns out to be of no use
    int version;  // 13000 for CUDA 13.0
    int gpus, gpu, sm;
    char name[128];
    Error *error; // where the calls that follow report
} Driver;

// Makes no context. Fails with the cause if there is no driver, or no GPU that tpcc supports.
MUST_USE bool driver_open(Driver *driver, Error *error);
// Whether the driver can run what that major version of CUDA compiled.
MUST_USE bool driver_supports(const Driver *driver, int64_t toolkit, Error *error);
bool driver_succeeded(const Driver *driver, unsigned result, const char *what);

#define DRIVER_CALL(driver, function, ...)                                                                   \
    driver_succeeded(driver, (driver)->api.function(__VA_ARGS__), #function)
