"""Trained weights, back in a Keras model."""

from typing import TYPE_CHECKING, Any

from tpcc.errors import BadInputError
from tpcc.keras_export import live

if TYPE_CHECKING:
    from tpcc.model import Model


def copy_weights(trained: "Model", keras_model: Any) -> None:
    """All of them, or after an error none."""
    variables = live.find_variables(keras_model)
    weights = {name: trained.read(name) for name in trained.parameters}
    if strangers := [name for name in weights if name not in variables]:
        raise BadInputError(
            f"the Keras model has no weight for {', '.join(strangers)}; its layers must have the names that "
            "they had in the export"
        )
    filled = {id(variables[name]) for name in weights}
    if missing := [weight.path for weight in keras_model.weights if id(weight) not in filled]:
        raise BadInputError(f"tpcc's model has no parameter for {', '.join(missing)}")
    for name, weight in weights.items():
        if weight.shape != tuple(variables[name].shape):
            raise BadInputError(
                f"'{name}' has the shape {list(weight.shape)}, but {list(variables[name].shape)} in Keras"
            )
    for name, weight in weights.items():
        variables[name].assign(weight)
