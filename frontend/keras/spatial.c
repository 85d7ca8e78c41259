// Layers over one to three axes of positions. Keras has the channels last, and tpcc's ops have them second;
// the compiler chooses the order in memory, so the permutations between the two cost nothing.
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

enum { MOST_AXES = 3, LARGEST_SETTING = 1 << 20 };

// A setting for each axis of positions.
typedef struct {
    int64_t of[MOST_AXES];
} PerAxis;

// A class's name says how many it has, as in Conv2DTranspose. 0 after an error.
static int count_axes(Keras *k, const Layer *layer, Tensor x) {
    int axes = *strpbrk(layer->kind->name, "123") - '0';
    if (x.shape.rank != axes + 2 || shape_last(x.shape) < 1)
        refuse(k, layer->entry,
               "the layer '%s' takes a batch, %d axes of positions and a fixed number of channels",
               layer->path, axes);
    return k->error->status ? 0 : axes;
}

// One number stands for a list of them.
static const Json *item_of(const Json *list, int index) {
    if (!list || list->kind != JSON_ARRAY) return list;
    return index < list->count ? &list->items[index] : list;
}

static int64_t read_setting(Keras *k, const Json *json, const char *key, int64_t least, int64_t fallback) {
    int64_t value = fallback;
    if (json && json->kind != JSON_NULL &&
        (!json_count(json, &value) || value < least || value > LARGEST_SETTING))
        refuse(k, json, "'%s' must have whole numbers from %d to %d", key, (int)least, LARGEST_SETTING);
    return k->error->status ? 1 : value;
}

static PerAxis sizes_option(Keras *k, const Layer *layer, const char *key, int axes) {
    PerAxis sizes = {{1, 1, 1}};
    for (int i = 0; i < axes; i++)
        sizes.of[i] = read_setting(k, item_of(json_get(layer->config, key), i), key, 1, 1);
    return sizes;
}

static void add_per_axis(JsonTree *node, const char *key, PerAxis values, int axes) {
    JsonTree *list = json_add_list(node, key);
    for (int i = 0; i < axes; i++) json_add_integer(list, NULL, values.of[i]);
}

static void add_permutation(Keras *k, Value out, Value x, const int *order, int rank) {
    JsonTree *dims = json_add_list(add_node(k, out, "permute", IN(x)), "dims");
    for (int i = 0; i < rank; i++) json_add_integer(dims, NULL, order[i]);
}

static Value with_channels_second(Keras *k, const Layer *layer, Tensor x) {
    Value y = new_value(k, layer, ".planes");
    add_permutation(k, y, x.value, (int[]){0, x.shape.rank - 1, 1, 2, 3}, x.shape.rank);
    return y;
}

static Tensor with_channels_last(Keras *k, const Layer *layer, Value planes, Shape shape) {
    int order[MOST_AXES + 2] = {0, 2, 3, 4};
    order[shape.rank - 1] = 1;
    Tensor y = new_result(k, layer, shape);
    add_permutation(k, y.value, planes, order, shape.rank);
    return y;
}

// Windows

typedef struct {
    int axes;
    PerAxis taps, strides, dilations;
    const char *padding; // valid, same or causal
} Windows;

static Windows read_windows(Keras *k, const Layer *layer, Tensor x, const char *size_key) {
    Windows w = {count_axes(k, layer, x)};
    w.taps = sizes_option(k, layer, size_key, w.axes);
    w.strides = sizes_option(k, layer, "strides", w.axes);
    w.dilations = sizes_option(k, layer, "dilation_rate", w.axes);
    w.padding = plain_name(k, json_get(layer->config, "padding"));
    if (word_index(WORDS("valid", "same", "causal"), w.padding) < 0)
        refuse(k, layer->entry, "the layer '%s' has the padding '%s'", layer->path, w.padding);
    return w;
}

static int64_t span_of(const Windows *w, int axis) {
    return (w->taps.of[axis] - 1) * w->dilations.of[axis] + 1;
}

// `same` adds just enough for a window at each stride, and the larger half of that goes last.
static void add_same_padding(Keras *k, JsonTree *sides, int64_t length, int64_t span, int64_t stride) {
    if (length >= 0 || stride == 1) {
        int64_t total = max64(span - (length > 0 ? (length - 1) % stride : 0) - 1, 0);
        json_add_integer(sides, NULL, total / 2);
        json_add_integer(sides, NULL, total - total / 2);
        return;
    }
    const char *name = size_text(k, length);
    const char *total = FORMAT("max(floor((%s-1)/%" PRId64 ")*%" PRId64 "+%" PRId64 "-%s, 0)", name, stride,
                               stride, span, name);
    json_add_string(sides, NULL, FORMAT("floor(%s/2)", total));
    json_add_string(sides, NULL, FORMAT("ceil(%s/2)", total));
}

// Gives the node its strides and padding, and returns the shape with a position for each window.
static Shape slide_windows(Keras *k, JsonTree *node, const Windows *w, Shape shape) {
    add_per_axis(node, "stride", w->strides, w->axes);
    JsonTree *sides = json_add_list(node, "padding");
    bool is_valid = !strcmp(w->padding, "valid");
    for (int i = 0; i < w->axes; i++) {
        int64_t *length = &shape.dims[i + 1], span = span_of(w, i), stride = w->strides.of[i];
        if (!strcmp(w->padding, "same")) {
            add_same_padding(k, sides, *length, span, stride);
        } else {
            json_add_integer(sides, NULL, is_valid ? 0 : span - 1);
            json_add_integer(sides, NULL, 0);
        }
        *length = derived_size(k, *length, (Linear){1, stride - (is_valid ? span : 1), stride});
    }
    return shape;
}

// Convolutions

// Keras's is [taps..., a, b]. This gives it as [b, a, taps...], or with `joins` as [a × b, 1, taps...].
static Value add_kernel(Keras *k, const Layer *layer, const char *name, const char *kind, const Windows *w,
                        Shape channels, bool joins) {
    Shape taps = shape_from(w->taps.of, w->axes);
    Shape shape = shape_insert(shape_insert(taps, w->axes, channels.dims[0]), w->axes + 1, channels.dims[1]);
    Value kernel = add_weight(k, layer, name, kind, shape, OVER_WINDOWS),
          turned = new_value(k, layer, ".taps");
    if (joins)
        add_reshape(k, turned, kernel,
                    shape_with(shape_with(shape, w->axes, 1), w->axes + 1, shape_size(channels)));
    add_permutation(k, turned, joins ? turned : kernel, (int[]){w->axes + 1, w->axes, 0, 1, 2}, shape.rank);
    return turned;
}

static Tensor convolved(Keras *k, const Layer *layer, Tensor x, Value kernel, const Windows *w,
                        int64_t groups, int64_t filters) {
    Value planes = with_channels_second(k, layer, x);
    JsonTree *node = add_node(k, planes, FORMAT("conv%dd", w->axes), IN(planes, kernel));
    add_per_axis(node, "dilation", w->dilations, w->axes);
    json_add_integer(node, "groups", groups);
    Shape shape = slide_windows(k, node, w, shape_with(x.shape, w->axes + 1, filters));
    return with_channels_last(k, layer, planes, shape);
}

Tensor apply_convolution(Keras *k, const Layer *layer, Tensor x) {
    Windows w = read_windows(k, layer, x, "kernel_size");
    int64_t filters = size_option(k, layer, "filters", 0), groups = size_option(k, layer, "groups", 1);
    if (k->error->status) return x;
    Value kernel =
        add_kernel(k, layer, "kernel", "kernel", &w, SHAPE(shape_last(x.shape) / groups, filters), false);
    return biased_and_activated(k, layer, convolved(k, layer, x, kernel, &w, groups, filters));
}

static Tensor each_channel_alone(Keras *k, const Layer *layer, Tensor x, const char *kernel_name) {
    Windows w = read_windows(k, layer, x, "kernel_size");
    Shape channels = SHAPE(shape_last(x.shape), size_option(k, layer, "depth_multiplier", 1));
    if (!shape_is_valid(channels))
        refuse(k, layer->entry, "the layer '%s' has too many channels", layer->path);
    if (k->error->status) return x;
    Value kernel = add_kernel(k, layer, kernel_name, "depthwise", &w, channels, true);
    return convolved(k, layer, x, kernel, &w, channels.dims[0], shape_size(channels));
}

Tensor apply_depthwise(Keras *k, const Layer *layer, Tensor x) {
    return biased_and_activated(k, layer, each_channel_alone(k, layer, x, "kernel"));
}

Tensor apply_separable(Keras *k, const Layer *layer, Tensor x) {
    x = each_channel_alone(k, layer, x, "depthwise_kernel");
    int64_t filters = size_option(k, layer, "filters", 0);
    if (k->error->status) return x;
    const PerAxis ones = {{1, 1, 1}};
    Windows points = {x.shape.rank - 2, ones, ones, ones, "valid"};
    Value kernel = add_kernel(k, layer, "pointwise_kernel", "pointwise", &points,
                              SHAPE(shape_last(x.shape), filters), false);
    return biased_and_activated(k, layer, convolved(k, layer, x, kernel, &points, 1, filters));
}

// What a transposed convolution leaves out of its whole result. `after` is negative where it adds positions.
typedef struct {
    int64_t before, after;
} Crop;

static Crop transposed_crop(Keras *k, const Layer *layer, const Windows *w, int axis) {
    int64_t span = span_of(w, axis), stride = w->strides.of[axis];
    int64_t extra =
        read_setting(k, item_of(json_get(layer->config, "output_padding"), axis), "output_padding", 0, -1);
    if (!strcmp(w->padding, "valid")) return (Crop){0, extra < 0 ? min64(span - stride, 0) : -extra};
    int64_t total = extra < 0 ? span - stride : span - span % 2 - extra, before = max64(total / 2, 0);
    return (Crop){before, total - before};
}

Tensor apply_transposed(Keras *k, const Layer *layer, Tensor x) {
    Windows w = read_windows(k, layer, x, "kernel_size");
    int64_t filters = size_option(k, layer, "filters", 0);
    if (k->error->status) return x;
    Value kernel = add_kernel(k, layer, "kernel", "kernel", &w, SHAPE(filters, shape_last(x.shape)), false);
    Value planes = with_channels_second(k, layer, x);
    JsonTree *node = add_node(k, planes, FORMAT("conv_transpose%dd", w.axes), IN(planes, kernel));
    add_per_axis(node, "stride", w.strides, w.axes);
    add_per_axis(node, "dilation", w.dilations, w.axes);
    JsonTree *sides = json_add_list(node, "padding"), *extras = json_add_list(node, "output_padding");
    Shape shape = shape_with(x.shape, w.axes + 1, filters);
    for (int i = 0; i < w.axes; i++) {
        Crop crop = transposed_crop(k, layer, &w, i);
        json_add_integer(sides, NULL, crop.before);
        json_add_integer(sides, NULL, max64(crop.after, 0));
        json_add_integer(extras, NULL, max64(-crop.after, 0));
        int64_t stride = w.strides.of[i], beyond = span_of(&w, i) - stride - crop.before - crop.after;
        shape.dims[i + 1] = derived_size(k, shape.dims[i + 1], (Linear){stride, beyond, 1});
    }
    return biased_and_activated(k, layer, with_channels_last(k, layer, planes, shape));
}

// Pooling

static bool takes_the_largest(const Layer *layer) { return strstr(layer->kind->name, "Max"); }

Tensor apply_pooling(Keras *k, const Layer *layer, Tensor x) {
    Windows w = read_windows(k, layer, x, "pool_size");
    if (k->error->status) return x;
    if (!is_set(json_get(layer->config, "strides"))) w.strides = w.taps;
    Value planes = with_channels_second(k, layer, x);
    JsonTree *node = add_node(
        k, planes, FORMAT("%s_pool%dd", takes_the_largest(layer) ? "max" : "avg", w.axes), IN(planes));
    add_per_axis(node, "kernel_size", w.taps, w.axes);
    if (!takes_the_largest(layer)) json_add_bool(node, "count_include_pad", false);
    return with_channels_last(k, layer, planes, slide_windows(k, node, &w, x.shape));
}

static Tensor over_all_positions(Keras *k, const Layer *layer, Tensor x, const char *op) {
    bool keeps = flag_option(k, layer->config, "keepdims", false);
    Tensor y = new_result(k, layer, x.shape);
    JsonTree *node = add_node(k, y.value, op, IN(x.value)), *dims = json_add_list(node, "dim");
    json_add_bool(node, "keepdim", keeps);
    for (int axis = 1; axis < x.shape.rank - 1; axis++) {
        json_add_integer(dims, NULL, axis);
        y.shape = keeps ? shape_with(y.shape, axis, 1) : shape_remove(y.shape, 1);
    }
    return y;
}

static Tensor masked_average(Keras *k, const Layer *layer, Tensor x, const Tensor *mask) {
    if (mask->shape.rank != 2)
        refuse(k, layer->entry, "the mask of '%s' must be [batch, positions]", layer->path);
    Value kept = add_cast(k, layer, ".mask", mask->value, "bool");
    add_along(k, kept, "unsqueeze", IN(kept), 2);
    Tensor masked = {new_value(k, layer, ".masked"), x.shape};
    add_node(k, masked.value, "where", IN(kept, x.value, literal(0)));
    Tensor y = over_all_positions(k, layer, masked, "sum");
    Tensor ones = {add_cast(k, layer, ".ones", kept, "f32"), shape_with(x.shape, 2, 1)};
    add_node(k, y.value, "div", IN(y.value, over_all_positions(k, layer, ones, "sum").value));
    return y;
}

Tensor apply_global_pooling(Keras *k, const Layer *layer, Tensor x) {
    if (!count_axes(k, layer, x)) return x;
    const Tensor *mask = layer_operand(layer, "mask");
    if (mask) return masked_average(k, layer, x, mask);
    return over_all_positions(k, layer, x, takes_the_largest(layer) ? "amax" : "mean");
}

// Other sizes

// `pad` lists the last axis first, and crops where it is negative.
static Tensor resize_borders(Keras *k, const Layer *layer, Tensor x, const char *key, int sign) {
    int axes = count_axes(k, layer, x);
    Tensor y = new_result(k, layer, x.shape);
    JsonTree *widths = json_add_list(add_node(k, y.value, "pad", IN(x.value)), "pad");
    for (int side = 0; side < 2; side++) json_add_integer(widths, NULL, 0);
    for (int axis = axes; axis > 0; axis--) {
        const Json *given = json_get(layer->config, key), *pair = axes > 1 ? item_of(given, axis - 1) : given;
        int64_t added = 0;
        for (int side = 0; side < 2; side++) {
            int64_t width = sign * read_setting(k, item_of(pair, side), key, 0, 0);
            json_add_integer(widths, NULL, width);
            added += width;
        }
        y.shape.dims[axis] = derived_size(k, x.shape.dims[axis], (Linear){1, added, 1});
    }
    return y;
}

Tensor apply_zero_padding(Keras *k, const Layer *layer, Tensor x) {
    return resize_borders(k, layer, x, "padding", 1);
}
Tensor apply_cropping(Keras *k, const Layer *layer, Tensor x) {
    return resize_borders(k, layer, x, "cropping", -1);
}

Tensor apply_upsampling(Keras *k, const Layer *layer, Tensor x) {
    int axes = count_axes(k, layer, x);
    const char *mode = plain_name(k, json_get(layer->config, "interpolation"));
    if (word_index(WORDS("", "nearest", "bilinear"), mode) < 0)
        refuse(k, layer->entry,
               "the layer '%s' has the interpolation '%s'; tpcc imports nearest and bilinear", layer->path,
               mode);
    if (k->error->status) return x;
    PerAxis factors = sizes_option(k, layer, "size", axes);
    Value planes = with_channels_second(k, layer, x);
    JsonTree *node = add_node(k, planes, "interpolate", IN(planes));
    add_per_axis(node, "scale_factor", factors, axes);
    if (*mode) json_add_string(node, "mode", mode);
    for (int i = 0; i < axes; i++)
        x.shape.dims[i + 1] = derived_size(k, x.shape.dims[i + 1], (Linear){factors.of[i], 0, 1});
    return with_channels_last(k, layer, planes, x.shape);
}

Tensor apply_spatial_dropout(Keras *k, const Layer *layer, Tensor x) {
    return count_axes(k, layer, x) ? drop_whole_channels(k, layer, x, "rate") : x;
}
