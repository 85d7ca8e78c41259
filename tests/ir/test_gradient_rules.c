// An op has a gradient rule or says that it has none, and a gradient is never lost in silence.
#include "ir/build.h"
#include "support/support.h"

static void every_op_says_what_its_gradient_is(void **state) {
    for (int i = 0; op_at(i); i++) {
        const Op *op = op_at(i);
        bool is_node_with_operands = op->infer && op->operands && *op->operands;
        if (is_node_with_operands && !op->gradient)
            fail_msg("%s needs a gradient rule, no_gradient or not_differentiable", op->name);
    }
}

// Differentiates the sum of `op` applied to a parameter, twice over.
static Error differentiate(const Op *op) {
    Error error = {0};
    Signature signature = {0};
    VEC_PUSH(&test_arena, signature.params, (Variable){.tensor = {"w", F32, SHAPE(3)}});
    Builder b = builder_new(&test_arena, &error);
    Node *w = ir_stored(&b, &op_param, 0, signature.params.items[0].tensor);
    b.origin.label = "node 'y'";
    Node *y = ir_binary(&b, op, w, w);
    graph_add_root(b.graph, (Root){ROOT_RESULT, "loss", ir_total(&b, y)});
    graph_free(autodiff(b.graph, &(PassContext){&signature, GOAL_GRADIENTS, .error = &error}));
    graph_free(b.graph);
    return error;
}

static void a_missing_rule_is_an_error(void **state) {
    Op op = op_mul;
    assert_int_equal(differentiate(&op).status, STATUS_OK);
    op.gradient = no_gradient;
    assert_int_equal(differentiate(&op).status, STATUS_OK);
    op.gradient = NULL;
    expect_contains(differentiate(&op).message, "node 'y': a gradient must pass through mul");
    op.gradient = not_differentiable;
    expect_contains(differentiate(&op).message, "node 'y': a gradient must pass through mul");
}

static void a_rule_for_only_some_operands_is_an_error_for_the_others(void **state) {
    write_json("scan.ir", "%w: f32[4] = param index=0\n"
                          "%y: f32[4] = scan 1, %w dim=0\n"
                          "%loss: f32[1] = sum %y dim=[0]\n"
                          "results:\n  result loss = %loss\n");
    expect_contains(shell(2, "tpcc opt scan.ir --passes autodiff"),
                    "scan, which has no rule for its operand 2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_op_says_what_its_gradient_is),
        cmocka_unit_test(a_missing_rule_is_an_error),
        cmocka_unit_test(a_rule_for_only_some_operands_is_an_error_for_the_others),
    };
    return RUN_TESTS(tests);
}
