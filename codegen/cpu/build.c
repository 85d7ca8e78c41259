// Turns printed kernels into a shared object with the system's C compiler. The library templates and the
// kernels are separate objects, compiled side by side and cached one by one.
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/cache.h"
#include "base/embedded.h"
#include "base/files.h"
#include "base/process.h"
#include "codegen/cpu/cpu.h"

const Backend cpu_backend = {cpu_print, cpu_build};

enum { UNIT_BYTES = 24 << 10 }; // of source: enough to be worth starting a compiler for

// Contraction is off so that a recomputed value has the same bits in every kernel. Matmuls ask for FMA.
static const char *const common_flags[] = {"-O2",
                                           "-std=gnu11",
                                           "-w",
                                           "-Wno-psabi",
                                           "-pipe",
                                           "-fPIC",
                                           "-fvisibility=hidden",
                                           "-fwrapv",
                                           "-ffp-contract=off",
                                           "-fno-math-errno",
                                           "-fno-trapping-math",
                                           "-fno-strict-aliasing",
                                           "-fno-tree-vectorize",
                                           "-fno-stack-protector",
                                           "-U_FORTIFY_SOURCE",
                                           NULL};

typedef struct {
    const char *name;
    Bytes source;
    Digest key;
} Unit;

typedef struct {
    Arena arena;
    Error *error;
    const char *cache, *folder;
    Strings compiler; // the command and its flags
    VEC(Unit) units;
} Build;

static void add_words(Build *build, Strings *command, const char *text) {
    for (size_t length; text && *(text += strspn(text, " \t")); text += length) {
        length = strcspn(text, " \t");
        VEC_PUSH(&build->arena, *command, arena_substring(&build->arena, text, length));
    }
}

static void add_all(Build *build, Strings *command, const char *const *words) {
    for (; *words; words++) VEC_PUSH(&build->arena, *command, *words);
}

static void choose_compiler(Build *build, Target target) {
    add_words(build, &build->compiler, getenv("TPCC_CC"));
    if (!build->compiler.count) add_words(build, &build->compiler, getenv("CC"));
    if (!build->compiler.count) add_words(build, &build->compiler, "cc");
    add_all(build, &build->compiler, common_flags);
    add_all(build, &build->compiler, target.cpu->flags);
    add_words(build, &build->compiler, getenv("TPCC_CFLAGS"));
}

static bool is_template(Build *build, const char *file, const char *name) {
    return name && !strcmp(file, arena_format(&build->arena, "%s.c", name));
}

static bool is_called_by(Build *build, const char *file, const char *template) {
    static const char *const calls[][2] = {
        {"convolution", "matmul"}, {"grouped", "matmul"}, {"grouped", "thin_matmul"}};
    for (int i = 0; template && i < COUNT_OF(calls); i++)
        if (!strcmp(template, calls[i][0]) && is_template(build, file, calls[i][1])) return true;
    return false;
}

// Whatever multiplies also packs.
static bool is_needed(Build *build, const char *file, const Program *program) {
    for (const KernelInfo *kernel = program->kernels.items; kernel < END_OF(program->kernels); kernel++)
        if (is_template(build, file, kernel->template) || is_template(build, file, kernel->multiplier) ||
            (kernel->multiplies && is_template(build, file, "pack")) ||
            is_called_by(build, file, kernel->template))
            return true;
    return false;
}

// Returns the key of the whole.
static Digest divide_into_units(Build *build, const Strings *sources, Target target, const Program *program) {
    for (const EmbeddedFile *file = embedded_files; file->name; file++)
        if (starts_with(file->name, "cpu/") && ends_with(file->name, ".c") &&
            is_needed(build, path_name(file->name), program))
            VEC_PUSH(&build->arena, build->units, (Unit){path_name(file->name), file->contents});
    Text text = {0};
    for (int i = 0; i < sources->count; i++) {
        text_printf(&text, "%s%s", text.length ? "" : "#include \"kernel.h\"\n\n", sources->items[i]);
        if (text.length < UNIT_BYTES && i + 1 < sources->count) continue;
        VEC_PUSH(&build->arena, build->units,
                 (Unit){arena_format(&build->arena, "kernels%d.c", i), text_finish(&text, &build->arena)});
    }
    Digest setup = digest_templates("cpu/");
    digest_add_string(&setup, target.cpu->name);
    for (int i = 0; i < build->compiler.count; i++) digest_add_string(&setup, build->compiler.items[i]);
    Digest whole = setup;
    for (Unit *unit = build->units.items; unit < END_OF(build->units); unit++) {
        unit->key = setup;
        digest_add(&unit->key, unit->source);
        digest_add_string(&whole, digest_hex(unit->key).text);
    }
    return whole;
}

static const char *work_path(Build *build, const char *name, const char *suffix) {
    return arena_format(&build->arena, "%s/%s%s", build->folder, name, suffix);
}

static bool prepare_folder(Build *build) {
    char *folder = arena_format(&build->arena, "%s/" CACHE_WORK_PREFIX "XXXXXX", build->cache);
    if (!mkdtemp(folder))
        return FAIL_ENVIRONMENT(build->error, "cannot write to the kernel cache %s: %s", build->cache,
                                strerror(errno));
    build->folder = folder;
    for (const EmbeddedFile *file = embedded_files; file->name; file++) {
        bool header = ends_with(file->name, ".h") &&
                      (starts_with(file->name, "cpu/") || starts_with(file->name, "shared/"));
        if (header && !write_file(work_path(build, path_name(file->name), ""), file->contents, build->error))
            return false;
    }
    return true;
}

static Strings compiler_command(Build *build, const char *mode, const char *output) {
    Strings command = {0};
    for (int i = 0; i < build->compiler.count; i++)
        VEC_PUSH(&build->arena, command, build->compiler.items[i]);
    add_all(build, &command, (const char *const[]){mode, "-o", output, NULL});
    return command;
}

static bool run_compiler(Build *build, const Strings *commands, int count) {
    if (run_commands(commands, count, work_path(build, "log", ""), build->error)) return true;
    error_append(build->error,
                 "\ntpcc compiles its kernels with gcc or clang: install one, or name it in TPCC_CC");
    return false;
}

static bool keep(Build *build, Digest key, const char *path, Arena *arena, Bytes *contents) {
    return read_file(arena, path, contents, build->error) &&
           cache_put(build->cache, key, *contents, build->error);
}

static bool compile_units(Build *build) {
    Strings *commands = NEW_ARRAY(&build->arena, Strings, build->units.count);
    const Unit **compiled = NEW_ARRAY(&build->arena, const Unit *, build->units.count);
    int count = 0;
    Bytes code;
    for (const Unit *unit = build->units.items; unit < END_OF(build->units); unit++) {
        const char *source = work_path(build, unit->name, ""), *object = work_path(build, unit->name, ".o");
        bool cached = cache_get(build->cache, unit->key, &build->arena, &code);
        if (!write_file(cached ? object : source, cached ? code : unit->source, build->error)) return false;
        if (cached) continue;
        commands[count] = compiler_command(build, "-c", object);
        VEC_PUSH(&build->arena, commands[count], source);
        compiled[count++] = unit;
    }
    if (!run_compiler(build, commands, count)) return false;
    for (int i = 0; i < count; i++)
        if (!keep(build, compiled[i]->key, work_path(build, compiled[i]->name, ".o"), &build->arena, &code))
            return false;
    return true;
}

static bool link_units(Build *build, Digest key, Program *program) {
    const char *output = work_path(build, "kernels", ".so");
    Strings command = compiler_command(build, "-shared", output);
    for (int i = 0; i < build->units.count; i++)
        VEC_PUSH(&build->arena, command, work_path(build, build->units.items[i].name, ".o"));
    VEC_PUSH(&build->arena, command, "-lm");
    return run_compiler(build, &command, 1) && keep(build, key, output, &program->arena, &program->image);
}

bool cpu_build(const Strings *sources, Target target, Program *program, Error *error) {
    Build build = {.error = error};
    build.cache = cache_folder(&build.arena, error);
    choose_compiler(&build, target);
    Digest key = divide_into_units(&build, sources, target, program);
    bool ok = build.cache &&
              (cache_get(build.cache, key, &program->arena, &program->image) ||
               (prepare_folder(&build) && compile_units(&build) && link_units(&build, key, program)));
    if (build.folder) {
        remove_folder(build.folder);
        cache_trim(build.cache);
    }
    arena_free(&build.arena);
    return ok;
}
