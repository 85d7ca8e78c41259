// Which masks are fused into attention, and how much they let it skip.
#include "cli/inspect/inspect.h"

static void describe_mask(const MaskFacts *mask, Text *out) {
    text_put(out, mask->label);
    if (mask->layers > 1) text_printf(out, " and %d more", mask->layers - 1);
    text_printf(out, ": %s%s", mask->why_not ? "not fused" : "fused", mask->causal ? ", causal" : "");
    if (mask->window) text_printf(out, ", a window of %" PRId64, mask->window);
    text_printf(out, "; skips %.0f%% of the blocks%s\n", 100 * mask->skipped,
                mask->finds_blocks ? ", and any others that a step finds hidden" : "");
    if (mask->why_not) text_printf(out, "%15s%s\n", "", mask->why_not);
    if (mask->stores_gradient)
        text_printf(out, "%15sit is trained, so its gradient is stored for every score\n", "");
}

void describe_masks(const Inspection *in, Text *out) {
    enum { SHOWN = 8 };
    for (int i = 0; i < min64(in->masks.count, SHOWN); i++) {
        text_printf(out, "%-13s", i ? "" : "masks");
        describe_mask(&in->masks.items[i], out);
    }
    if (in->masks.count > SHOWN)
        text_printf(out, "%13sand %d more, which --json lists\n", "", in->masks.count - SHOWN);
}

void masks_as_json(const Inspection *in, JsonTree *object) {
    JsonTree *list = json_add_list(object, "masks");
    for (const MaskFacts *mask = in->masks.items; mask < END_OF(in->masks); mask++) {
        JsonTree *entry = json_add_object(list, NULL);
        json_add_string(entry, "node", mask->label);
        json_add_integer(entry, "layers", mask->layers);
        json_add_bool(entry, "fused", !mask->why_not);
        if (mask->why_not) json_add_string(entry, "why_not", mask->why_not);
        json_add_bool(entry, "causal", mask->causal);
        json_add_integer(entry, "window", mask->window);
        json_add_f32(entry, "skipped_blocks", mask->skipped);
        json_add_bool(entry, "finds_blocks", mask->finds_blocks);
        json_add_bool(entry, "stores_gradient", mask->stores_gradient);
    }
}
