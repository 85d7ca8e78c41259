"""What a live Keras model holds and its to_json() leaves out: kept where tpcc can, and else objected to."""

import inspect
import sys
from collections.abc import Iterator
from functools import reduce
from typing import Any

import keras

# By parameter's name. A variable that is tied has several names.
Variables = dict[str, Any]

_ATTENTION_PARTS = {"query": "query", "key": "key", "value": "value", "attention_output": "output"}
_RECURRENT = ("SimpleRNN", "GRU", "LSTM")


def _held_as(*names: str, within: str = "") -> dict[str, str]:
    return {name: within + name for name in names}


# For each class: its parameters' names, and the attributes that hold them.
_WEIGHTS = {
    "Dense": _held_as("kernel", "bias"),
    "Embedding": _held_as("embeddings"),
    "LayerNormalization": _held_as("gamma", "beta"),
    "GroupNormalization": _held_as("gamma", "beta"),
    "BatchNormalization": _held_as("gamma", "beta", "moving_mean", "moving_variance"),
    **{f"Conv{n}D{ending}": _held_as("kernel", "bias") for n in (1, 2, 3) for ending in ("", "Transpose")},
    **{f"DepthwiseConv{n}D": _held_as("kernel", "bias") for n in (1, 2)},
    **{f"SeparableConv{n}D": _held_as("depthwise_kernel", "pointwise_kernel", "bias") for n in (1, 2)},
    **dict.fromkeys(_RECURRENT, _held_as("kernel", "recurrent_kernel", "bias", within="cell.")),
    "MultiHeadAttention": {
        f"{name}.{weight}": f"{part}_dense.{weight}"
        for name, part in _ATTENTION_PARTS.items()
        for weight in ("kernel", "bias")
    },
}
KERAS_EPSILON = 1e-7  # within which the importer's losses keep a probability


def list_layers(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Those within nested models and wrappers too, each under the path that the importer gives it."""
    is_wrapper = isinstance(model, keras.layers.Bidirectional)
    for layer in (model.forward_layer, model.backward_layer) if is_wrapper else getattr(model, "layers", ()):
        yield prefix + layer.name, layer
        if isinstance(layer, keras.Model | keras.layers.Bidirectional):
            yield from list_layers(layer, f"{prefix}{layer.name}.")


def _attribute(owner: Any, path: str) -> Any:
    return reduce(lambda part, name: getattr(part, name, None), path.split("."), owner)


def find_variables(model: Any) -> Variables:
    found = {
        f"{path}.{name}": _attribute(layer, attribute)
        for path, layer in list_layers(model)
        for name, attribute in _WEIGHTS.get(type(layer).__name__, {}).items()
    }
    return {name: variable for name, variable in found.items() if isinstance(variable, keras.Variable)}


def _optimizer(model: Any) -> Any:
    """The one that updates the weights, or None."""
    optimizer: Any = getattr(model, "optimizer", None)
    return optimizer.inner_optimizer if type(optimizer) is keras.optimizers.LossScaleOptimizer else optimizer


def describe_optimizer(model: Any) -> Any:
    """It need not be the one that compile() was given."""
    return keras.saving.serialize_keras_object(model.optimizer)


def steps_remembered(model: Any) -> int:
    """How many steps have left their mark on the optimizer's moments, or on its schedule."""
    optimizer = _optimizer(model)
    is_plain_sgd = isinstance(optimizer, keras.optimizers.SGD) and not optimizer.momentum
    is_plain_sgd &= not callable(optimizer._learning_rate)
    return 0 if is_plain_sgd else int(optimizer.iterations.numpy())


def _decays(optimizer: Any, variable: Any) -> bool:
    """Keras has no public way to read what exclude_from_weight_decay was told."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        return True
    if hasattr(optimizer, "_is_excluded_from_weight_decay"):  # from Keras 3.16
        return not optimizer._is_excluded_from_weight_decay(variable)
    return bool(optimizer._use_weight_decay(variable))


def _describe_regularizer(regularizer: Any) -> Any:
    """One of the user's own is objected to."""
    is_known = regularizer is not None and _is_keras_own(regularizer)
    return keras.saving.serialize_keras_object(regularizer) if is_known else None


def describe_weights(model: Any, variables: Variables) -> dict[str, dict[str, Any]]:
    # They differ in a frozen model with a layer that was thawed afterwards.
    trained = model.trainable_variables if keras.backend.backend() == "jax" else model.trainable_weights
    trained_ids = {id(variable) for variable in trained}
    first_names: dict[int, str] = {}
    return {
        name: {
            "tied_to": first_names.setdefault(id(variable), name),
            "trainable": id(variable) in trained_ids,
            "decay": _decays(_optimizer(model), variable),
            "regularizer": _describe_regularizer(variable.regularizer),
        }
        for name, variable in variables.items()
    }


def honours_training_argument() -> bool:
    """A Keras that writes training=False on a call that was not given it also overrides it while fitting."""
    x = keras.Input((1,), name="x")
    probe = keras.Model(x, keras.layers.Dropout(0, seed=0, name="dropout")(x), name="probe")
    return "training" not in probe.get_config()["layers"][1]["inbound_nodes"][0]["kwargs"]


def _is_keras_own(thing: Any) -> bool:
    """Of a function, or of an object's class. Its name and module may have been copied from Keras's."""
    symbol = thing if inspect.isfunction(thing) else type(thing)
    module = sys.modules.get(symbol.__module__)
    return symbol.__module__.split(".")[0] == "keras" and getattr(module, symbol.__name__, None) is symbol


def _replaced_methods(thing: Any) -> list[str]:
    """Keras itself wraps each layer's build, and before 3.16 its quantize."""
    names = [name for name in vars(thing) if name not in ("build", "quantize")]
    return [name for name in names if inspect.isfunction(getattr(type(thing), name, None))]


def _code_objections(owner: str, thing: Any) -> Iterator[str]:
    if thing is None or isinstance(thing, str):
        return
    if not _is_keras_own(thing):
        name = getattr(thing, "__name__", type(thing).__name__)
        yield f"{owner} is '{name}', which is not Keras's own"
    elif not inspect.isfunction(thing):
        yield from (f"{owner} has its own '{method}'" for method in _replaced_methods(thing))


def _layer_objections(path: str, layer: Any) -> Iterator[str]:
    yield from _code_objections(f"'{path}'", layer)
    if type(layer).__name__ in (*_WEIGHTS, "Activation"):
        for part in ("activation", "recurrent_activation", "cell"):
            yield from _code_objections(f"the {part} of '{path}'", getattr(layer, part, None))
    yield from _code_objections(f"the activity_regularizer of '{path}'", layer.activity_regularizer)
    if type(layer) is not keras.layers.MultiHeadAttention or not layer.built:
        return
    for name, attribute in _ATTENTION_PARTS.items():
        part, owner = getattr(layer, f"{attribute}_dense"), f"'{path}.{name}'"
        yield from _code_objections(owner, part)
        for feature in ("lora_rank", "quantization_mode", "activity_regularizer"):
            if getattr(part, feature, None):
                yield f"{owner} sets '{feature}'"


def _variable_objections(model: Any, variables: Variables) -> Iterator[str]:
    for name, variable in variables.items():
        yield from _code_objections(f"the regularizer of '{name}'", variable.regularizer)
        for feature in ("constraint", "overwrite_with_gradient"):
            if getattr(variable, feature, None):
                yield f"'{name}' has a '{feature}'"
    # The weights of a layer that is refused anyway need no word.
    owners = [layer for _, layer in list_layers(model) if type(layer).__name__ in _WEIGHTS]
    known = {id(variable) for variable in variables.values()}
    for owner in owners:
        if others := [weight.name for weight in owner.weights if id(weight) not in known]:
            yield f"'{owner.name}' has the further weights {', '.join(others)}"


def _training_objections(model: Any) -> Iterator[str]:
    # An activity's penalty from the last call is kept in the same place.
    owners = [model, *(layer for _, layer in list_layers(model) if not layer.activity_regularizer)]
    if any(owner._losses for owner in owners):
        yield "the model has losses from 'add_loss'"
    if not getattr(model, "compiled", False):
        return
    yield from _code_objections("the optimizer", _optimizer(model))
    if callable(schedule := getattr(_optimizer(model), "_learning_rate", None)):
        yield from _code_objections("the learning rate", schedule)
    for loss in keras.tree.flatten(model.loss):
        yield from _code_objections("the loss", loss)
    clips = "crossentropy" in str(model.loss).lower()
    if clips and keras.config.epsilon() != KERAS_EPSILON:
        yield f"keras.config.epsilon() is {keras.config.epsilon()}, and not {KERAS_EPSILON}"


def objections(model: Any, variables: Variables) -> Iterator[str]:
    yield from _code_objections(f"the model '{model.name}'", model)
    for path, layer in list_layers(model):
        yield from _layer_objections(path, layer)
    yield from _variable_objections(model, variables)
    yield from _training_objections(model)
