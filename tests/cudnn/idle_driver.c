// A driver with no GPU behind it, which is enough for the real cuDNN to compile and plan. The library looks
// up many functions before it starts, so this has all that the toolkit's stub has, and nearly all of them
// fail.

enum { SUCCESS = 0, NO_DEVICE = 100 };

static int fail(void) { return NO_DEVICE; }
static int succeed(void) { return SUCCESS; }

// Nothing looks inside a handle, but it must not be null.
static int give_handle(void **handle) {
    *handle = handle;
    return SUCCESS;
}

#define FAILS(name) int name(void) __attribute__((alias("fail")));
#define SUCCEEDS(name) int name(void) __attribute__((alias("succeed")));
#define GIVES_HANDLE(name) int name(void **handle) __attribute__((alias("give_handle")));
#include "idle_driver_functions.h"
