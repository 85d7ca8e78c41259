// References made from tpcc's own tables, so that they cannot fall behind it.
#include <stdio.h>
#include <string.h>

#include "base/embedded.h"
#include "base/scanner.h"
#include "base/template.h"
#include "cli/cli.h"

static int count_public_attrs(const Op *op) {
    int count = 0;
    while (count < op->attr_count && !op->attrs[count].internal) count++;
    return count;
}

static void put_words(Text *out, const char *const *words, const char *separator) {
    for (int i = 0; words[i]; i++) text_printf(out, "%s%s", i ? separator : "", words[i]);
}

static void add_attr_schema(const AttrSpec *spec, JsonTree *properties) {
    static const char *const definitions[] = {[ATTR_INT] = "#/definitions/integer",
                                              [ATTR_NUMBER] = "#/definitions/number",
                                              [ATTR_BOOL] = "#/definitions/flag",
                                              [ATTR_INTS] = "#/definitions/integers",
                                              [ATTR_NUMBERS] = "#/definitions/numbers"};
    JsonTree *choices = json_add_list(json_add_object(properties, spec->name), "anyOf");
    JsonTree *given = json_add_object(choices, NULL);
    if (spec->kind == ATTR_WORD) {
        JsonTree *words = json_add_list(given, "enum");
        for (const char *const *word = spec->words; *word; word++) json_add_string(words, NULL, *word);
    } else {
        json_add_string(given, "$ref", definitions[spec->kind]);
    }
    if (!spec->required) json_add_string(json_add_object(choices, NULL), "type", "null");
}

static void describe_node_of(const Op *op, JsonTree *schema) {
    static const char *const of_any_node[] = {"op", "out", "if", "precision", "comment"};
    int least, most;
    op_operand_range(op, &least, &most);
    JsonTree *required = json_add_list(schema, "required");
    json_add_string(required, NULL, "op");
    if (least) json_add_string(required, NULL, "in");
    json_add_bool(schema, "additionalProperties", false);

    JsonTree *properties = json_add_object(schema, "properties");
    for (int i = 0; i < COUNT_OF(of_any_node); i++) json_add_bool(properties, of_any_node[i], true);
    JsonTree *operands = json_add_object(properties, "in");
    json_add_string(operands, "description", op->operands);
    json_add_integer(operands, "minItems", least);
    json_add_integer(operands, "maxItems", most);
    for (int i = 0; i < count_public_attrs(op); i++) {
        if (op->attrs[i].required) json_add_string(required, NULL, op->attrs[i].name);
        add_attr_schema(&op->attrs[i], properties);
    }
}

// If a node names this op, then it has the op's operands and attributes.
static void add_op_rule(const Op *op, JsonTree *rules) {
    JsonTree *rule = json_add_object(rules, NULL);
    JsonTree *condition = json_add_object(rule, "if");
    JsonTree *properties = json_add_object(condition, "properties");
    json_add_string(json_add_object(properties, "op"), "const", op->name);
    json_add_string(json_add_list(condition, "required"), NULL, "op");
    describe_node_of(op, json_add_object(rule, "then"));
}

// A line for each item, moved in to where the schema's template has the list.
static void print_rules(const JsonTree *rules, Text *out) {
    enum { MARGIN = 6 };
    Text lines = {0};
    json_print_indented(&lines, rules, 1);
    for (char *rest = lines.data, *line; (line = strtok_r(rest, "\n", &rest));) {
        if (out->length) text_printf(out, "\n%*s", MARGIN, "");
        text_put(out, line);
    }
    text_free(&lines);
}

static void print_schema(Text *out) {
    JsonTree *names = json_new_list(), *rules = json_new_list();
    for (int i = 0; op_at(i); i++) {
        if (!op_at(i)->lower) continue;
        json_add_string(names, NULL, op_at(i)->name);
        add_op_rule(op_at(i), rules);
    }
    Arena arena = {0};
    Map blanks = {0};
    Text text = {0};
    json_print_inline(&text, names);
    fill_blank(&arena, &blanks, "names", text_finish(&text, &arena).data);
    print_rules(rules, &text);
    fill_blank(&arena, &blanks, "ops", text_finish(&text, &arena).data);
    expand_template(out, embedded_find("cli/schema.json.in")->contents.data, &blanks);
    json_free(names);
    json_free(rules);
    arena_free(&arena);
}

static void put_attr_row(const AttrSpec *spec, Text *out) {
    text_printf(out, spec->required ? "**`%s`**" : "`%s`", spec->name);
    if (spec->kind == ATTR_WORD) {
        text_put(out, " (");
        put_words(out, spec->words, ", ");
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
    for (const TextCommand *command = text_commands; command->name; command++) {
        text_printf(out, "\n.SS tpcc %s", command->name);
        put_roff(out, "\nFrom the Python package, which has its --help: ", command->summary);
    }
    for (CommandId id = 0; id < COMMAND_COUNT; id++) {
        Text shared = {0};
        const Flag *flag;
        text_printf(out, "\n.SS tpcc %s", commands[id].name);
        put_roff(out, "\n\\&", commands[id].usage);
        put_roff(out, "\n.PP\n\\&", commands[id].details);
        for (int i = 0; (flag = flag_of(id, i)); i++) {
            if (map_get(&described, flag->help)) {
                put_roff(&shared, shared.length ? ", " : "\n.PP\nAlso, as above: ", flag->name);
                continue;
            }
            map_put(&arena, &described, flag->help, &arena);
            put_roff(out, "\n.TP\n\\fB", flag->name);
            put_roff(out, "\\fP ", flag->value_name);
            put_roff(out, "\n\\&", flag->help);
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
    for (const TextCommand *command = text_commands; command->name; command++)
        text_printf(out, " %s", command->name);
    text_put(out, "' ;;\n    2:print:*) words='schema ops man completion' ;;\n");
    for (CommandId id = 0; id < COMMAND_COUNT; id++) {
        const Flag *flag;
        for (int i = 0; (flag = flag_of(id, i)); i++) {
            if (!flag->words) continue;
            text_printf(out, "    *:%s:%s) words='", commands[id].name, flag->name);
            put_words(out, flag->words, " ");
            text_put(out, "' ;;\n");
        }
        text_printf(out, "    *:%s:*) flags='--help", commands[id].name);
        for (int i = 0; (flag = flag_of(id, i)); i++) text_printf(out, " %s", flag->name);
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
