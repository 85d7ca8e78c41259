"""from_keras and `tpcc import`, against Keras itself. With --write, it saves their JSON for the C tests."""

import os
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import tpcc

os.environ["KERAS_BACKEND"] = "torch"
import keras  # noqa: E402
from keras import layers  # noqa: E402

RANDOM = np.random.default_rng(0)


def classifier():
    hidden = [layers.Dense(width, activation="relu") for width in (128, 64, 32)]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, activation="softmax")])
    model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
    return model, [RANDOM.normal(size=(100, 64))], np.eye(10)[RANDOM.integers(10, size=100)]


def regression():
    model = keras.Sequential(
        [keras.Input((10,)), layers.Dense(100, "relu"), layers.Dense(50, "tanh"), layers.Dense(5)]
    )
    model.compile(keras.optimizers.SGD(0.05, 0.9), keras.losses.MeanSquaredError(), metrics=["mae"])
    return model, [RANDOM.normal(size=(100, 10))], RANDOM.normal(size=(100, 5))


def language_model():
    model = keras.Sequential(
        [keras.Input((None,)), layers.Embedding(50, 16), layers.LayerNormalization(), layers.Dense(50)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.AdamW(0.01), loss, metrics=[keras.metrics.SparseCategoricalAccuracy("right")]
    )
    return model, [RANDOM.integers(50, size=(100, 7))], RANDOM.integers(50, size=(100, 7))


def transformer():
    ids = keras.Input((12,), dtype="int32")
    x = layers.Embedding(40, 24)(ids)
    for causal in (False, True):
        mixed = layers.MultiHeadAttention(3, 8, value_dim=5)(x, x, use_causal_mask=causal)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(0)(mixed)]))
        x = layers.LayerNormalization(epsilon=1e-6)(x + layers.Dense(24)(layers.Dense(48, "gelu")(x)))
    model = keras.Model(ids, layers.Dense(40, "softmax")(x))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, [RANDOM.integers(40, size=(100, 12))], RANDOM.integers(40, size=(100, 12))


def shared_and_nested():
    left, right, inner = keras.Input((6,)), keras.Input((2, 3)), keras.Input((6,))
    tower = keras.Model(inner, layers.Dense(4, "selu", trainable=False)(inner))
    twice = keras.Sequential([keras.Input((4,)), layers.Dense(4, use_bias=False), layers.LeakyReLU()])
    x = layers.Concatenate()([twice(twice(tower(left))), tower(layers.Flatten()(right)) * 0.5])
    x = layers.Reshape((-1, 2))(x)
    x = layers.MultiHeadAttention(2, 3)(query=x, value=right, key=layers.Activation("swish")(right))
    last = keras.Input((4, 2))
    head = keras.Model(last, layers.Dense(1, "sigmoid")(layers.GlobalAveragePooling1D()(last)))
    model = keras.Model([left, right], head(x))
    model.compile(
        keras.optimizers.Adam(0.01, global_clipnorm=0.1), "binary_crossentropy", metrics=["accuracy"]
    )
    return (
        model,
        [RANDOM.normal(size=(100, 6)), RANDOM.normal(size=(100, 2, 3))],
        RANDOM.integers(2, size=(100, 1)),
    )


MODELS = (classifier, regression, language_model, transformer, shared_and_nested)


class FromKeras(unittest.TestCase):
    def test_predictions_and_two_epochs_match_on_one_rank_and_two(self):
        keras.utils.set_random_seed(0)
        for make in MODELS:
            with tempfile.TemporaryDirectory() as folder:
                source, x, y = make()
                tpcc.from_keras(source, folder)
                given = x if len(x) > 1 else x[0]
                predicted = source.predict(given, verbose=0)
                expected = source.fit(given, y, batch_size=32, epochs=2, shuffle=False, verbose=0).history
                for ranks in (1, 2):
                    with self.subTest(make.__name__, ranks=ranks), tpcc.compile(folder, fsdp=ranks) as model:
                        np.testing.assert_allclose(
                            model.predict(*x)["output"], predicted, rtol=1e-4, atol=1e-5
                        )
                        history = model.fit(*x, y, epochs=2, shuffle=False)
                        for name, values in expected.items():
                            np.testing.assert_allclose(history[name], values, rtol=1e-4, err_msg=name)

    def test_what_it_lacks_is_refused_by_name(self):
        def dense(optimizer="adam", **options):
            model = keras.Sequential([keras.Input((3,)), layers.Dense(2, **options)])
            model.compile(optimizer, "mse")
            return model

        refused = {
            "UnitNormalization": keras.Sequential([keras.Input((3, 2)), layers.UnitNormalization()]),
            "mask_zero": keras.Sequential([keras.Input((3,)), layers.Embedding(5, 2, mask_zero=True)]),
            "needs a shape": keras.Sequential([layers.Dense(2)]),
            "kernel_regularizer": dense(kernel_regularizer="orthogonal_regularizer"),
            "nadam": dense("nadam"),
        }
        for cause, model in refused.items():
            with tempfile.TemporaryDirectory() as folder, self.assertRaisesRegex(tpcc.BadInputError, cause):
                tpcc.from_keras(model, folder)


if __name__ == "__main__" and sys.argv[1:] == ["--write"]:
    for make in (classifier, transformer, shared_and_nested):
        path = Path(__file__).parent.parent / "files" / "keras" / f"{make.__name__}.json"
        path.write_text(make()[0].to_json() + "\n")
