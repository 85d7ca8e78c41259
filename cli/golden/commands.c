// The test and diff commands.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "cli/golden/case.h"

static void put_xml(Text *out, const char *text) {
    for (const char *c = text; *c; c++) {
        if (strchr("<>&\"\n", *c))
            text_printf(out, "&#%d;", *c);
        else
            text_append(out, (unsigned char)*c < ' ' ? " " : c, 1);
    }
}

static void add_to_junit(const Case *c, Text *xml) {
    const char *kind = c->error.status > STATUS_FAILED ? "error" : "failure",
               *why = c->error.status ? c->error.message : text_string(&c->faults);
    text_put(xml, "  <testcase classname=\"tpcc\" name=\"");
    put_xml(xml, c->folder);
    text_printf(xml, "\" time=\"%.3f\">", c->seconds);
    if (*why) {
        text_printf(xml, "<%s message=\"", kind);
        put_xml(xml, why);
        text_put(xml, "\"/>");
    }
    text_put(xml, "</testcase>\n");
}

static void show_case(const Case *c) {
    enum { MOST_LINES = 8 };
    bool passed = !c->error.status && !c->faults.length;
    printf("%-5s%s  (%.1f s)\n",
           !passed                ? "FAIL"
           : c->arguments->record ? "kept"
                                  : "ok",
           c->folder, c->seconds);
    int shown = 0;
    for (const char *line = c->error.status ? c->error.message : text_string(&c->faults), *end; *line;
         line = end + (*end != '\0')) {
        end = line + strcspn(line, "\n");
        if (shown++ < MOST_LINES || !*end || !end[1])
            printf("     %.*s\n", (int)(end - line), line);
        else if (shown == MOST_LINES + 1)
            puts("     ...");
    }
    fflush(stdout);
}

static void run_in_scratch(Case *c) {
    const char *root = getenv("TMPDIR");
    if (!root || !*root) root = "/tmp";
    double start = seconds_now();
    c->scratch = mkdtemp(arena_format(&c->arena, "%s/tpcc-test-XXXXXX", root));
    if (c->scratch) {
        run_case(c);
        remove_folder(in_scratch(c, "run"));
        remove_folder(c->scratch);
    } else {
        error_set(&c->error, STATUS_ENVIRONMENT, "cannot make a folder in %s: %s", root, strerror(errno));
    }
    c->seconds = seconds_now() - start;
}

// The exit status is the gravest of the cases'.
bool test_command(Arguments *arguments, Error *error) {
    EngineOptions options;
    if (!engine_options(arguments, &options, error) || !guard_inputs(arguments, NULL, error)) return false;
    Text cases = {0}, xml = {0};
    int counts[STATUS_ENVIRONMENT + 1] = {0}, total = arguments->paths.count;
    Status gravest = STATUS_OK;
    for (int i = 0; i < total; i++) {
        Case c = {.arguments = arguments, arguments->paths.items[i], .options = options};
        run_in_scratch(&c);
        Status status = c.error.status ? c.error.status : c.faults.length ? STATUS_FAILED : STATUS_OK;
        counts[status]++;
        if (status > gravest) gravest = status;
        show_case(&c);
        add_to_junit(&c, &cases);
        text_free(&c.faults);
        arena_free(&c.arena);
    }
    printf("%d %s, %d failed\n", counts[STATUS_OK], arguments->record ? "recorded" : "passed",
           total - counts[STATUS_OK]);
    text_printf(&xml,
                "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"tpcc\" tests=\"%d\" "
                "failures=\"%d\" errors=\"%d\">\n%s</testsuite>\n",
                total, counts[STATUS_FAILED], total - counts[STATUS_OK] - counts[STATUS_FAILED],
                text_string(&cases));
    if (!arguments->junit || write_file(arguments->junit, text_bytes(&xml), error)) error->status = gravest;
    text_free(&cases);
    text_free(&xml);
    return !error->status;
}

static bool is_same_bits(const StoredTensor *a, const StoredTensor *b) {
    return a->kind == b->kind && a->width == b->width && a->big_endian == b->big_endian &&
           a->column_major == b->column_major &&
           !memcmp(a->data, b->data, (size_t)(shape_size(a->shape) * a->width));
}

// Large integers can differ although their doubles do not.
static bool report_pair(const StoredTensor *got, const StoredTensor *want, double tolerance, double floor,
                        Error *error) {
    if (!tensor_read(got, 0, 0, F32, &(float){0}, error) || !tensor_read(want, 0, 0, F32, &(float){0}, error))
        return false;
    if (!shape_equal(got->shape, want->shape)) {
        printf("%s: the shapes are %s and %s\n", got->name, phrase_shape(got->shape).text,
               phrase_shape(want->shape).text);
        return false;
    }
    if (is_same_bits(got, want)) return true;
    Distance d = distance_between((Elements){got}, (Elements){want}, NULL, shape_size(got->shape),
                                  is_gradient(want) ? floor : 0, true);
    bool hidden = d.error == 0 && tolerance == 0 && got->kind == STORED_INT && want->kind == STORED_INT &&
                  got->width == want->width && got->big_endian == want->big_endian &&
                  got->column_major == want->column_major;
    if (d.error > 0)
        printf("%s: %s%s\n", got->name, phrase_distance(d, got->shape).text,
               d.error > tolerance ? "" : " (within the tolerance)");
    if (hidden) printf("%s: integers above 2^53 differ\n", got->name);
    return d.error <= tolerance && !hidden;
}

static void compare_files(const TensorFile *files, double tolerance, Error *error) {
    bool unnamed =
        (files[0].unnamed || files[1].unnamed) && files[0].tensors.count == 1 && files[1].tensors.count == 1;
    double floor = tolerance > 0 ? floor_for(OF_GRADIENT, 0, typical_gradient(&files[1])) : 0;
    int alike = 0, different = 0;
    for (int side = 0; side < 2; side++)
        for (int i = 0; i < files[side].tensors.count && !error->status; i++) {
            const StoredTensor *own = files[side].tensors.items[i],
                               *other = unnamed ? files[!side].tensors.items[0]
                                                : tensor_find(&files[!side], own->name);
            if (!other) printf("%s: only in %s\n", own->name, files[side].path);
            if (!other || !side)
                ++*(other && report_pair(own, other, tolerance, floor, error) ? &alike : &different);
        }
    if (error->status) return;
    printf("%d tensor%s alike, %d different\n", alike, plural(alike), different);
    if (different) error->status = STATUS_FAILED;
}

bool diff_command(Arguments *arguments, Error *error) {
    if (arguments->paths.count != 2)
        return FAIL(error, "diff takes two files; usage: tpcc diff %s", commands[DIFF].usage);
    TensorFile files[2] = {0};
    if (tensor_file_open(&files[0], arguments->paths.items[0], AS_TENSORS, error) &&
        tensor_file_open(&files[1], arguments->paths.items[1], AS_TENSORS, error))
        compare_files(files, arguments->tolerance, error);
    for (int i = 0; i < 2; i++) tensor_file_close(&files[i]);
    return !error->status;
}
