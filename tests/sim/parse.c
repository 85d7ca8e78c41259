// Parses as much of PTX as NVRTC writes for tpcc's kernels. Anything else is fatal when the module loads.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "sim/ptx.h"

// Dynamic shared memory follows the static, whose size is known only at the function's end.
typedef enum { SYMBOL_VALUE, SYMBOL_REGISTERS, SYMBOL_DYNAMIC_SHARED, SYMBOL_GLOBAL } SymbolKind;

typedef struct {
    SymbolKind kind;
    uint64_t value;       // an address, a label's place, or the first register
    int64_t bytes, width; // of a global, which is allocated when first used
    const char *initialiser;
} Symbol;

typedef struct {
    int instr;
    const char *label;
} Jump;

typedef struct {
    CUmodule module;
    Arena *arena;
    const char *at;
    Map globals, locals;
    CUfunction function;
    VEC(Jump) jumps;
    int dynamic_shared; // the register that holds its address, or 0
} Parser;

static _Noreturn void cannot_parse(const Parser *p, const char *why) {
    fatal("%s: %.*s", why, (int)strcspn(p->at, ";\n"), p->at);
}

static void skip_space(Parser *p) {
    for (p->at += strspn(p->at, " \t\r\n"); starts_with(p->at, "//"); p->at += strspn(p->at, " \t\r\n"))
        p->at += strcspn(p->at, "\n");
}

static bool take(Parser *p, const char *text) {
    skip_space(p);
    if (!starts_with(p->at, text)) return false;
    p->at += strlen(text);
    return true;
}

static void expect(Parser *p, const char *text) {
    if (!take(p, text)) cannot_parse(p, "unexpected PTX");
}

static void skip_past(Parser *p, char end) { p->at += strcspn(p->at, (char[]){end, 0}) + 1; }

// A name, perhaps with a leading dot. It stops at the next dot.
static const char *word(Parser *p) {
    skip_space(p);
    const char *start = p->at;
    for (p->at += *p->at == '.'; isalnum((unsigned char)*p->at) || (*p->at && strchr("_$%", *p->at));)
        p->at++;
    if (p->at == start) cannot_parse(p, "unexpected PTX");
    return arena_substring(p->arena, start, (size_t)(p->at - start));
}

static uint64_t number(Parser *p) {
    skip_space(p);
    bool real = p->at[0] == '0' && p->at[1] && strchr("fFdD", p->at[1]);
    uint64_t value = strtoull(p->at + (real ? 2 : 0), (char **)&p->at, real ? 16 : 0);
    p->at += *p->at == 'U';
    return value;
}

static Type type_named(const char *name) {
    static const char *const kinds[] = {[BITS] = ".b", ".u", ".s", ".f", ".bf"};
    if (!strcmp(name, ".pred")) return (Type){PREDICATE, 1};
    if (!strcmp(name, ".e4m3x2")) return (Type){FP8_E4M3, 8, true};
    if (!strcmp(name, ".e5m2x2")) return (Type){FP8_E5M2, 8, true};
    for (TypeKind kind = BITS; kind <= BFLOAT; kind++) {
        char *end;
        if (!starts_with(name, kinds[kind]) || !isdigit((unsigned char)name[strlen(kinds[kind])])) continue;
        long bits = strtol(name + strlen(kinds[kind]), &end, 10);
        if (bits <= 64 && (!*end || (bits == 16 && !strcmp(end, "x2")))) return (Type){kind, (int)bits, *end};
    }
    return (Type){UNTYPED};
}

static void define(Parser *p, const char *name, Symbol symbol) {
    map_put(p->arena, p->function ? &p->locals : &p->globals, name,
            arena_copy(p->arena, &symbol, sizeof symbol));
}

typedef struct {
    const char *name;
    int64_t bytes, width, alignment;
} Variable;

// ".align 4 .b8 name[24]"
static Variable variable(Parser *p) {
    Variable v = {.alignment = 1};
    for (v.name = word(p); v.name[0] == '.'; v.name = word(p)) {
        if (!strcmp(v.name, ".align")) v.alignment = (int64_t)number(p);
        if (type_named(v.name).kind) v.bytes = v.width = type_named(v.name).bits / 8;
    }
    if (take(p, "[")) {
        v.bytes *= (int64_t)number(p);
        expect(p, "]");
    }
    return v;
}

static int64_t place(Parser *p, Variable v, int64_t *used) {
    int64_t offset = round_up(*used, max64(v.alignment, v.width));
    *used = offset + v.bytes;
    define(p, v.name, (Symbol){SYMBOL_VALUE, (uint64_t)offset});
    return offset;
}

static void allocate_global(Parser *p, Symbol *symbol) {
    Parser values = {.at = symbol->initialiser};
    *symbol = (Symbol){SYMBOL_VALUE, memory_allocate((size_t)symbol->bytes), symbol->bytes, symbol->width};
    VEC_PUSH(p->arena, p->module->globals, symbol->value);
    begin_work(&(Tensors){0});
    char *data = access_global(symbol->value, symbol->bytes, WRITE, 0);
    if (!take(&values, "=")) return;
    take(&values, "{");
    do {
        uint64_t value = number(&values);
        data = (char *)memcpy(data, &value, (size_t)symbol->width) + symbol->width;
    } while (take(&values, ","));
}

static int constant(Parser *p, uint64_t value) {
    CUfunction f = p->function;
    for (int i = 0; i < f->constants.count; i++)
        if (f->constants.items[i].value == value) return f->constants.items[i].number;
    VEC_PUSH(p->arena, f->constants, (Constant){f->registers, value});
    return f->registers++;
}

static int special_register(Parser *p, const char *name) {
    static const char *const vectors[] = {"%tid", "%ntid", "%ctaid", "%nctaid", NULL};
    if (word_index(vectors, name) >= 0) return TID + 3 * word_index(vectors, name) + (word(p)[1] - 'x');
    return !strcmp(name, "%laneid") ? LANEID : !strcmp(name, "_") ? SINK : -1;
}

// A register of a numbered set, such as %r12, is found under the set's name.
static int scalar_operand(Parser *p) {
    skip_space(p);
    if (isdigit((unsigned char)*p->at) || *p->at == '-') return constant(p, number(p));
    const char *name = word(p);
    int special = special_register(p, name);
    if (special >= 0) return special;
    size_t length = strlen(name);
    Symbol *symbol = map_get(&p->locals, name) ? map_get(&p->locals, name) : map_get(&p->globals, name);
    if (!symbol) {
        while (length && isdigit((unsigned char)name[length - 1])) length--;
        symbol = map_get(&p->locals, arena_substring(p->arena, name, length));
    }
    REQUIRE(symbol, "an unknown operand: %s", name);
    if (symbol->kind == SYMBOL_GLOBAL) allocate_global(p, symbol);
    if (symbol->kind == SYMBOL_REGISTERS) return (int)(symbol->value + strtoull(name + length, NULL, 10));
    if (symbol->kind == SYMBOL_VALUE) return constant(p, symbol->value);
    if (!p->dynamic_shared) p->dynamic_shared = p->function->registers++;
    return p->dynamic_shared;
}

static void add_operand(Parser *p, Instr *instr) {
    if (instr->count == MOST_OPERANDS) cannot_parse(p, "too many operands");
    instr->operands[instr->count++] = scalar_operand(p);
}

static void operand(Parser *p, Instr *instr) {
    if (take(p, "{")) {
        do add_operand(p, instr);
        while (take(p, ","));
        expect(p, "}");
    } else if (take(p, "[")) {
        add_operand(p, instr);
        // Only cp.async has two addresses. The second's offset follows it as an operand.
        uint64_t offset = take(p, "+") ? number(p) : 0;
        if (HAS(instr, async) && instr->count > 1)
            instr->operands[instr->count++] = constant(p, offset);
        else
            instr->offset = (int64_t)offset;
        expect(p, "]");
    } else {
        add_operand(p, instr);
        if (take(p, "|")) add_operand(p, instr);
    }
}

static const Opcode *find_opcode(const char *name) {
    const Opcode *const lists[] = {arithmetic_opcodes, transfer_opcodes, warp_opcodes};
    for (int i = 0; i < COUNT_OF(lists); i++)
        for (const Opcode *opcode = lists[i]; opcode->name; opcode++)
            if (!strcmp(opcode->name, name)) return opcode;
    return NULL;
}

static void instruction(Parser *p) {
#define AS_NAME(name) "." #name,
    static const char *const modifiers[] = {MODIFIERS(AS_NAME) NULL};
    Instr instr = {.text = p->at};
    if (take(p, "@")) {
        instr.negated = take(p, "!");
        instr.guard = scalar_operand(p);
    }
    instr.opcode = find_opcode(word(p));
    while (instr.opcode && *p->at == '.') {
        const char *name = word(p);
        Type type = type_named(name);
        int modifier = word_index(modifiers, name);
        if (type.kind && !instr.from.kind) *(instr.type.kind ? &instr.from : &instr.type) = type;
        if (modifier >= 0) instr.modifiers |= UINT64_C(1) << modifier;
        if (!type.kind && (modifier < 0 || instr.modifiers & ~instr.opcode->modifiers)) instr.opcode = NULL;
    }
    // Arithmetic on halves is not simulated.
    bool half = instr.type.kind >= FLOAT && instr.type.bits == 16;
    if (!instr.opcode || (half && strcmp(instr.opcode->name, "cvt") != 0))
        cannot_parse(&(Parser){.at = instr.text}, "an unknown instruction");
    if (instr.opcode->flow == FLOW_BRANCH)
        VEC_PUSH(p->arena, p->jumps, (Jump){p->function->code.count, word(p)});
    while (!take(p, ";")) {
        operand(p, &instr);
        if (!instr.results) instr.results = instr.count;
        take(p, ",");
    }
    VEC_PUSH(p->arena, p->function->code, instr);
}

static void registers(Parser *p) {
    word(p);
    do {
        define(p, word(p), (Symbol){SYMBOL_REGISTERS, (uint64_t)p->function->registers});
        p->function->registers += take(p, "<") ? (int)number(p) : 1;
        take(p, ">");
    } while (take(p, ","));
}

static void statement(Parser *p) {
    CUfunction f = p->function;
    if (take(p, ".reg"))
        registers(p);
    else if (take(p, ".shared"))
        place(p, variable(p), &f->static_shared);
    else if (take(p, ".local"))
        place(p, variable(p), &f->local_bytes);
    else if (take(p, ".pragma"))
        skip_past(p, ';');
    else if (p->at[strcspn(p->at, ": \t\n")] != ':')
        instruction(p);
    else
        define(p, word(p), (Symbol){SYMBOL_VALUE, (uint64_t)f->code.count});
    if (!take(p, ";")) take(p, ":");
}

static void finish_function(Parser *p) {
    CUfunction f = p->function;
    for (int i = 0; i < p->jumps.count; i++) {
        const Symbol *label = map_get(&p->locals, p->jumps.items[i].label);
        REQUIRE(label, "an unknown label: %s", p->jumps.items[i].label);
        f->code.items[p->jumps.items[i].instr].target = (int)label->value;
    }
    VEC_PUSH(p->arena, f->code, (Instr){find_opcode("ret"), .text = "ret;"});
    f->static_shared = round_up(f->static_shared, 16);
    f->local_bytes = round_up(f->local_bytes, 16);
    f->most_dynamic_shared = (48 << 10) - f->static_shared;
    if (p->dynamic_shared)
        VEC_PUSH(p->arena, f->constants, (Constant){p->dynamic_shared, (uint64_t)f->static_shared});
    map_put(p->arena, &p->module->functions, f->name, f);
    *p = (Parser){p->module, p->arena, p->at, p->globals};
}

static void entry(Parser *p) {
    CUfunction f = p->function = NEW(p->arena, struct CUfunc_st);
    *f = (struct CUfunc_st){word(p), .registers = FIXED_REGISTERS, .most_threads = 1024};
    int64_t param_bytes = 0;
    for (expect(p, "("); !take(p, ")"); take(p, ",")) {
        Variable v = variable(p);
        VEC_PUSH(p->arena, f->params, (Param){(int)place(p, v, &param_bytes), (int)v.bytes});
    }
    REQUIRE(param_bytes <= MOST_PARAM_BYTES, "a bad launch: %s has over 4 KB of arguments", f->name);
    for (; !take(p, "{"); skip_past(p, '\n'))
        if (take(p, ".maxntid")) f->most_threads = (int)number(p);
    for (int depth = 1; depth;) {
        if (take(p, "{"))
            depth++;
        else if (take(p, "}"))
            depth--;
        else
            statement(p);
    }
    finish_function(p);
}

CUmodule ptx_parse(const char *text) {
    CUmodule module = must_realloc(NULL, sizeof *module);
    *module = (struct CUmod_st){0};
    Parser *p = &(Parser){module, &module->arena, arena_string(&module->arena, text)};
    for (skip_space(p); *p->at; skip_space(p)) {
        if (take(p, ".version") || take(p, ".target") || take(p, ".address_size")) {
            skip_past(p, '\n');
        } else if (take(p, ".entry")) {
            entry(p);
        } else if (take(p, ".extern .shared")) {
            define(p, variable(p).name, (Symbol){SYMBOL_DYNAMIC_SHARED});
            expect(p, ";");
        } else if (take(p, ".global")) {
            Variable v = variable(p);
            define(p, v.name, (Symbol){SYMBOL_GLOBAL, 0, v.bytes, v.width, p->at});
            skip_past(p, ';');
        } else if (!take(p, ".visible") && !take(p, ".weak")) {
            cannot_parse(p, "unexpected PTX");
        }
    }
    return module;
}

void ptx_free(CUmodule module) {
    for (int i = 0; i < module->globals.count; i++) memory_free(module->globals.items[i]);
    arena_free(&module->arena);
    free(module);
}
