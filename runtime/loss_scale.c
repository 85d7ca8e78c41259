#include "runtime/loss_scale.h"

#include <math.h>

enum { STEPS_BEFORE_GROWTH = 2000 };
static const double SMALLEST_SCALE = 0x1p-24, LARGEST_SCALE = 0x1p40;

static bool all_finite(const TensorSpec *tensor, const void *data) {
    for (int64_t i = 0, size = shape_size(tensor->shape); i < size; i++)
        if (!isfinite(tensor->dtype == F32 ? ((const float *)data)[i]
                                           : scalar_load(tensor->dtype, data, i).f))
            return false;
    return true;
}

static bool results_are_finite(const Executable *executable, Role role) {
    for (int i = 0; i < executable->program->results.count; i++) {
        const Port *port = &executable->program->results.items[i];
        if (port->role == role && !all_finite(&port->tensor, executable->results[i])) return false;
    }
    return true;
}

bool run_with_loss_scaling(Device *device, Executable *executable, StepSettings *settings, LossScaler *scaler,
                           Error *error) {
    for (settings->loss_scale = scaler->scale;; settings->loss_scale /= 2) {
        if (!device_run(device, executable, settings, settings->loss_scale < scaler->scale, error))
            return false;
        if (!executable->program->scales_loss || executable_fault(executable) >= 0 ||
            !results_are_finite(executable, ROLE_LOSS))
            return true;
        if (results_are_finite(executable, ROLE_GRADIENT)) break;
        if (settings->loss_scale <= SMALLEST_SCALE) return true;
    }
    if (settings->loss_scale < scaler->scale) *scaler = (LossScaler){settings->loss_scale};
    if (++scaler->clean_steps >= STEPS_BEFORE_GROWTH)
        *scaler = (LossScaler){fmin(2 * scaler->scale, LARGEST_SCALE)};
    return true;
}
