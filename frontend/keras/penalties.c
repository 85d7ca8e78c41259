// Regularisers, each of which gives the loss a term.
#include "frontend/keras/keras.h"

#define TERM named("loss.term")

bool has_regularizer(const Json *given) {
    return is_keras_own(given) &&
           (is_of_class(given, "L1") || is_of_class(given, "L2") || is_of_class(given, "L1L2"));
}

static void penalise(Keras *k, const Json *regularizer, Value value, bool per_example) {
    if (!is_set(regularizer)) return;
    if (!has_regularizer(regularizer))
        refuse(k, regularizer, "'%s' has a 'regularizer' that is not Keras's own L1, L2 or L1L2", value.name);
    const Json *config = json_get(regularizer, "config");
    Penalty penalty = {value, number_option(k, config, "l1", 0), number_option(k, config, "l2", 0),
                       per_example};
    VEC_PUSH(&k->arena, k->penalties, penalty);
}

void penalise_weight(Keras *k, const Json *regularizer, Value weight) {
    penalise(k, regularizer, weight, false);
}

void penalise_activity(Keras *k, const Layer *layer, Tensors outputs) {
    for (int i = 0; i < outputs.count; i++)
        penalise(k, json_get(layer->config, "activity_regularizer"), outputs.items[i].value, true);
}

// Adds the sum of TERM's elements, times the factor. An activity's is a mean over the examples.
static void add_term(Keras *k, Value loss, const Penalty *penalty, double factor) {
    if (penalty->per_example) add_along(k, TERM, "mean", IN(TERM), 0);
    add_node(k, TERM, "sum", IN(TERM));
    add_node(k, TERM, "mul", IN(TERM, literal(factor)));
    add_node(k, loss, "add", IN(loss, TERM));
}

void add_penalties(Keras *k, Value loss) {
    for (const Penalty *penalty = k->penalties.items; penalty < END_OF(k->penalties); penalty++) {
        if (penalty->l1 != 0) {
            add_node(k, TERM, "abs", IN(penalty->value));
            add_term(k, loss, penalty, penalty->l1);
        }
        if (penalty->l2 != 0) {
            add_node(k, TERM, "mul", IN(penalty->value, penalty->value));
            add_term(k, loss, penalty, penalty->l2);
        }
    }
}
