// References made from tpcc's own tables, so that they cannot fall behind it.
#include <stdio.h>
#include <string.h>

#include "base/embedded.h"
#include "base/scanner.h"
#include "cli/cli.h"

static int count_public_attrs(const Op *op) {
    int count = 0;
    while (count < op_attr_count(op) && !op->attrs[count].internal) count++;
    return count;
}

static void put_words(Text *out, const char *const *words, const char *quote, const char *separator) {
    for (int i = 0; words[i]; i++) text_printf(out, "%s%s%s%s", i ? separator : "", quote, words[i], quote);
}

static void put_attr_schema(const AttrSpec *spec, Text *out) {
    static const char *const kinds[] = {[ATTR_INT] = "integer",
                                        [ATTR_NUMBER] = "number",
                                        [ATTR_BOOL] = "flag",
                                        [ATTR_INTS] = "integers",
                                        [ATTR_NUMBERS] = "numbers"};
    text_printf(out, ", \"%s\": {\"anyOf\": [", spec->name);
    if (spec->kind == ATTR_WORD) {
        text_put(out, "{\"enum\": [");
        put_words(out, spec->words, "\"", ", ");
        text_put(out, "]}");
    } else {
        text_printf(out, "{\"$ref\": \"#/definitions/%s\"}", kinds[spec->kind]);
    }
    text_put(out, spec->required ? "]}" : ", {\"type\": \"null\"}]}");
}

static void put_op_schema(const Op *op, Text *out) {
    int least, most;
    op_operand_range(op, &least, &most);
    text_printf(out,
                "        {\"if\": {\"properties\": {\"op\": {\"const\": \"%s\"}}, \"required\": [\"op\"]},\n "
                "        \"then\": {\"required\": [\"op\"%s",
                op->name, least ? ", \"in\"" : "");
    for (int i = 0; i < count_public_attrs(op); i++)
        if (op->attrs[i].required) text_printf(out, ", \"%s\"", op->attrs[i].name);
    text_printf(out,
                "], \"additionalProperties\": false, \"properties\": {\"op\": true, \"out\": true, \"if\": "
                "true, \"precision\": true, \"comment\": true,\n"
                "          \"in\": {\"description\": \"%s\", \"minItems\": %d, \"maxItems\": %d}",
                op->operands, least, most);
    for (int i = 0; i < count_public_attrs(op); i++) put_attr_schema(&op->attrs[i], out);
    text_put(out, "}}},\n");
}

static void print_schema(Text *out) {
    const char *text = embedded_find("cli/schema.json.in")->contents.data, *names = strstr(text, "${names}"),
               *ops = strstr(text, "${ops}");
    text_append(out, text, (size_t)(names - text));
    for (int i = 0, listed = 0; op_at(i); i++)
        if (op_at(i)->lower) text_printf(out, "%s\"%s\"", listed++ ? ", " : "", op_at(i)->name);
    text_append(out, names + strlen("${names}"), (size_t)(ops - names) - strlen("${names}"));
    for (int i = 0; op_at(i); i++)
        if (op_at(i)->lower) put_op_schema(op_at(i), out);
    text_put(out, ops + strlen("${ops}"));
}

static void put_attr_row(const AttrSpec *spec, Text *out) {
    text_printf(out, spec->required ? "**`%s`**" : "`%s`", spec->name);
    if (spec->kind == ATTR_WORD) {
        text_put(out, " (");
        put_words(out, spec->words, "", ", ");
        text_put(out, ")");
    }
    if (spec->required || (spec->kind != ATTR_WORD && (spec->fallback == 0 || isinf(spec->fallback)))) return;
    text_put(out, " = ");
    if (spec->kind == ATTR_WORD || spec->kind == ATTR_BOOL)
        text_put(out, spec->words ? spec->words[(int)spec->fallback] : "true");
    else
        text_number(out, spec->fallback);
}

static bool are_called_alike(const Op *a, const Op *b) {
    bool alike = !strcmp(a->operands, b->operands) && count_public_attrs(a) == count_public_attrs(b);
    for (int i = 0; alike && i < count_public_attrs(a); i++)
        alike = !strcmp(a->attrs[i].name, b->attrs[i].name) && a->attrs[i].fallback == b->attrs[i].fallback &&
                a->attrs[i].required == b->attrs[i].required;
    return alike;
}

static void print_ops(Text *out) {
    text_put(out, "| ops | operands | attributes |\n| --- | --- | --- |\n");
    for (int i = 0; op_at(i); i++) {
        const Op *op = op_at(i);
        bool is_first = op->lower;
        for (int other = 0; is_first && other < i; other++)
            is_first = !op_at(other)->lower || !are_called_alike(op, op_at(other));
        if (!is_first) continue;
        text_put(out, "|");
        for (int other = i; op_at(other); other++)
            if (op_at(other)->lower && are_called_alike(op, op_at(other)))
                text_printf(out, " `%s`", op_at(other)->name);
        text_printf(out, " | %s | ", op->operands);
        for (int a = 0; a < count_public_attrs(op); a++) {
            text_put(out, a ? ", " : "");
            put_attr_row(&op->attrs[a], out);
        }
        text_put(out, " |\n");
    }
}

static void put_roff(Text *out, const char *before, const char *text) {
    text_put(out, before);
    for (const char *c = text; *c; c++) {
        if (*c == '-' || *c == '\\' || *c == '"' || *c == '\n')
            text_put(out, *c == '-' ? "\\-" : *c == '"' ? "\\(dq" : *c == '\n' ? " " : "\\e");
        else
            text_append(out, c, 1);
    }
}

// Flags that several commands share are described at the first.
static void print_man(Text *out) {
    Arena arena = {0};
    Map described = {0};
    text_put(out, ".TH TPCC 1 \"\" \"tpcc " TPCC_VERSION
                  "\"\n.SH NAME\ntpcc \\- compile a model into a fused native training step\n"
                  ".SH SYNOPSIS\n.B tpcc\n.I COMMAND\n[\\fIARGUMENTS\\fP]\n.SH COMMANDS");
    for (CommandId id = 0; id < COMMAND_COUNT; id++) {
        Text shared = {0};
        FlagHelp flag;
        text_printf(out, "\n.SS tpcc %s", commands[id].name);
        put_roff(out, "\n\\&", commands[id].usage);
        put_roff(out, "\n.PP\n\\&", commands[id].details);
        for (int i = 0; flag_of(id, i, &flag); i++) {
            if (map_get(&described, flag.help)) {
                put_roff(&shared, shared.length ? ", " : "\n.PP\nAlso, as above: ", flag.name);
                continue;
            }
            map_put(&arena, &described, flag.help, &arena);
            put_roff(out, "\n.TP\n\\fB", flag.name);
            put_roff(out, "\\fP ", flag.value_name);
            put_roff(out, "\n\\&", flag.help);
        }
        text_put(out, text_finish(&shared, &arena).data);
    }
    text_printf(out, "\n%s", embedded_find("cli/man.in")->contents.data);
    arena_free(&arena);
}

static void print_completion(Text *out) {
    text_put(out, "# Completion for tpcc in bash, or in zsh after bashcompinit.\n_tpcc() {\n  local "
                  "word=${COMP_WORDS[COMP_CWORD]} flags= words=\n"
                  "  case $COMP_CWORD:${COMP_WORDS[1]}:${COMP_WORDS[COMP_CWORD - 1]} in\n    1:*) "
                  "words='--help --version");
    for (CommandId id = 0; id < COMMAND_COUNT; id++) text_printf(out, " %s", commands[id].name);
    text_put(out, "' ;;\n    2:print:*) words='schema ops man completion' ;;\n");
    for (CommandId id = 0; id < COMMAND_COUNT; id++) {
        FlagHelp flag;
        for (int i = 0; flag_of(id, i, &flag); i++) {
            if (!flag.words) continue;
            text_printf(out, "    *:%s:%s) words='", commands[id].name, flag.name);
            put_words(out, flag.words, "", " ");
            text_put(out, "' ;;\n");
        }
        text_printf(out, "    *:%s:*) flags='--help", commands[id].name);
        for (int i = 0; flag_of(id, i, &flag); i++) text_printf(out, " %s", flag.name);
        text_put(out, "' ;;\n");
    }
    text_put(out, "  esac\n  [[ $word != -* ]] || words=\"$words $flags\"\n  COMPREPLY=($(compgen -W "
                  "\"$words\" -- \"$word\"))\n}\ncomplete -o default -F _tpcc tpcc\n");
}

bool print_command(Arguments *arguments, Error *error) {
    static const char *const kinds[] = {"schema", "ops", "man", "completion", NULL};
    static void (*const printers[])(Text *) = {print_schema, print_ops, print_man, print_completion};
    int kind;
    if (!json_expect_word(&(Json){JSON_STRING, .string = arguments->path}, kinds, "what to print", &kind,
                          error))
        return false;
    Text out = {0};
    printers[kind](&out);
    fputs(out.data, stdout);
    text_free(&out);
    return true;
}
