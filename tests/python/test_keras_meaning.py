"""from_keras keeps a call's arguments and what the live model holds, or refuses them; and its own check.

It runs under Keras's torch back end, or the one that KERAS_BACKEND names.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import unittest
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import tpcc
from tpcc.session import Session

os.environ.setdefault("KERAS_BACKEND", "torch")
import keras
from keras import layers

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 4, 3)).astype(np.float32)


def dense(optimizer="sgd", loss="mse", **options):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, name="fc", **options)])
    model.compile(optimizer, loss)
    return model


def attention_model():
    x = keras.Input((3, 2))
    return keras.Model(x, layers.MultiHeadAttention(1, 2, name="heads")(x, x))


class KerasCase(unittest.TestCase):
    def setUp(self):
        keras.utils.set_random_seed(0)
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name, "exported")

    def warnings_of(self, action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
        return "\n".join(str(w.message) for w in caught if w.category is UserWarning)

    def export(self, model, **options):
        """With the check, which must not be left out."""
        said = self.warnings_of(lambda: tpcc.from_keras(model, self.folder, **options))
        self.assertNotIn("not checked", said)
        return said

    def graph(self):
        return json.loads((self.folder / "model.json").read_text())

    def assert_refused(self, model, *causes):
        with self.assertRaises(tpcc.UnsupportedError) as refusal:
            tpcc.from_keras(model, self.folder, check=False)
        for cause in causes:
            self.assertIn(cause, str(refusal.exception))
        self.assertEqual(list(self.folder.parent.iterdir()), [])

    def assert_close(self, got, want):
        self.assertLess(np.linalg.norm(got - want), 1e-4 * np.linalg.norm(want))

    def import_json(self, description):
        source = self.folder.with_name("keras.json")
        source.write_text(json.dumps(description))
        self.folder.mkdir(exist_ok=True)
        return self.warnings_of(
            lambda: Session().import_model(str(source), [], str(self.folder / "model.json"))
        )


class Calls(KerasCase):
    def test_masks_are_used_by_position_or_keyword_also_where_they_hide_a_whole_row(self):
        x, kept = keras.Input((None, 2)), keras.Input((None,), dtype="bool")
        pairs = keras.Input((None, None))
        heads, dropping = layers.MultiHeadAttention(2, 2), layers.MultiHeadAttention(2, 2, dropout=0.5)
        outputs = [
            layers.GlobalAveragePooling1D()(x, kept),
            layers.GlobalAveragePooling1D(keepdims=True)(inputs=x, mask=kept),
            heads(x, x, value_mask=kept),
            heads(x, value=x, key_mask=kept, use_causal_mask=True),
            heads(x, x, x, kept, kept, kept, pairs),
            heads(x, x, query_mask=kept),
            dropping(x, x, attention_mask=pairs),
        ]
        model = keras.Model([x, kept, pairs], outputs)
        self.assertIn("query_mask", self.export(model))
        given = [RANDOM.normal(size=(3, 5, 2)), np.tile(np.arange(5) % 2 == 1, (3, 1)), np.ones((3, 5, 5))]
        given[2][:, 2] = 0
        with tpcc.compile(self.folder, threads=1) as exported:
            results = exported.predict(*given)
        for got, want in zip(results.values(), model.predict(given, verbose=0), strict=True):
            self.assert_close(got, want)

    def test_constants_activations_and_names_keep_their_meaning(self):
        x, other = keras.Input((2, 3), name="positive"), keras.Input((2, 3), dtype="float16", name="below")
        h = layers.Dense(3, layers.LeakyReLU(0.7))(x)
        outputs = [
            keras.ops.subtract(x2=h, x1=2.5) * True + x * False + other,
            h * keras.ops.convert_to_tensor(1.5),
            layers.Dense(3, layers.ReLU(max_value=0.1))(h),
            layers.Activation(keras.ops.gelu)(h),
            layers.Softmax(axis=1)(h),
        ]
        model = keras.Model([x, other], outputs)
        self.export(model)
        self.assertIn("tanh", [node.get("approximate") for node in self.graph()["nodes"]])

    def test_a_nested_model_takes_and_gives_dicts_and_converts_its_inputs(self):
        a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
        by_key = keras.Model({"b": b, "a": a}, {"z": layers.Dense(3)(a) - b, "y": a * b})
        by_name = keras.Model([b, a], a - b)
        whole = keras.Input((3,), dtype="int32")
        left, right = keras.Input((3,), name="left"), keras.Input((3,), name="right")
        results = by_key({"a": left, "b": right})
        outputs = {
            "second": by_name({"a": results["z"], "b": results["y"]}),
            "first": keras.Model(whole, whole * 2)(left * 3),
        }
        model = keras.Model({"right": right, "left": left}, outputs)
        self.export(model, example_inputs={"left": X, "right": Y})

    def rates(self):
        nodes = self.graph()["nodes"]
        return [
            node.get("p", node.get("dropout")) for node in nodes if node["op"] in ("dropout", "attention")
        ]

    def test_training_false_stops_dropout_in_that_call(self):
        x = keras.Input((3, 2))
        h = layers.Dropout(0.1)(x)
        h = layers.Dropout(0.2)(h, training=False)
        h = layers.MultiHeadAttention(1, 2, dropout=0.3)(h, h, training=False)
        h = keras.Sequential([layers.Dropout(0.4)])(h, training=False)
        said = self.export(keras.Model(x, layers.Dropout(0.5)(h)), check=False)
        self.assertEqual(self.rates(), [0.1, 0, 0, 0, 0.5])
        self.assertIn("may carry training=False over", said)

    def test_json_that_may_be_from_an_earlier_keras_is_read_as_that_meant_it_or_refused(self):
        x = keras.Input((3,))
        description = json.loads(keras.Model(x, layers.Dropout(0.2)(x, training=False)).to_json())
        with self.assertRaisesRegex(tpcc.BadInputError, "training=False"):
            self.import_json(description)
        del description["config"]["layers"][0]["config"]["optional"]
        description["config"]["layers"][1]["inbound_nodes"][0]["kwargs"]["mask"] = {"a": None, "b": [None]}
        self.import_json(description)
        self.assertEqual(self.rates(), [0.2])

    def test_every_layer_that_is_refused_is_named_at_once(self):
        class Dense(layers.Dense):
            pass

        x, kept = keras.Input((3, 2)), keras.Input((3, 2), dtype="bool")
        refused = {
            "'first' is a PReLU; likewise 'second'": layers.PReLU(name="second")(
                layers.PReLU(name="first")(x)
            ),
            "'inner.noise' is a GaussianNoise": keras.Sequential(
                [layers.GaussianNoise(1, name="noise")], name="inner"
            )(x),
            "'mine' is a Dense, which is not Keras's own": Dense(2, name="mine")(x),
            "'soft' is called with 'mask'": layers.Softmax(name="soft")(x, kept),
            "'always' is called with training=True": layers.Dropout(0.1, name="always")(x, training=True),
            "'scores' is called with 'return_attention_scores'": layers.MultiHeadAttention(
                1, 1, name="scores"
            )(x, x, return_attention_scores=True)[1],
            "is given a constant tensor as 'x2'": x * np.arange(2.0),
            "'wide' has the dtype policy 'float64'": layers.Dense(1, dtype="float64", name="wide")(x),
            "'odd' has the activation 'mish'": layers.Dense(1, "mish", name="odd")(x),
            "'norm' has an 'axis' that is not the last": layers.LayerNormalization(1, name="norm")(x),
            "'flat' has the data_format": layers.Flatten("channels_first", name="flat")(x),
        }
        self.assert_refused(keras.Model([x, kept], list(refused.values())), *refused)

    def test_a_layer_that_has_no_json_is_named_with_the_others(self):
        class Holder(layers.Layer):
            def __init__(self, held, **options):
                super().__init__(**options)

            def call(self, x):
                return x

        stack = [keras.Input((3, 2)), Holder(object(), name="mine"), layers.PReLU(name="slope")]
        self.assert_refused(keras.Sequential(stack), "'mine' is a Holder", "'slope' is a PReLU")

    def test_an_unknown_key_is_named(self):
        for place in ("layer", "loss", "optimizer", "compile"):
            description = json.loads(dense(loss=keras.losses.MeanSquaredError()).to_json())
            compiled = description["compile_config"]
            owner = description["config"]["layers"][1] if place == "layer" else compiled.get(place)
            config = owner["config"] if owner else compiled
            with self.subTest(place):
                config["novelty"] = False
                self.assertIn("'novelty'", self.import_json(description))
                config["novelty"] = 2
                with self.assertRaisesRegex(tpcc.BadInputError, "'novelty'"):
                    self.import_json(description)


class LiveModel(KerasCase):
    def test_training_follows_the_live_flags_ties_and_optimizer(self):
        shared = layers.Dense(3, bias_initializer="ones", name="shared")
        inner = keras.Sequential([keras.Input((3,)), shared], name="inner")
        last = layers.Dense(3, bias_initializer="ones", name="last")
        model = keras.Sequential([keras.Input((3,)), inner, layers.Activation("tanh"), shared, last])
        model.compile("sgd", "mse", loss_weights=[3.0])
        model.optimizer = keras.optimizers.AdamW(0.5, weight_decay=0.5)
        model.optimizer.exclude_from_weight_decay(var_list=[last.kernel], var_names=["bias"])
        model.optimizer.learning_rate = 0.1
        last.bias.trainable = False
        self.assertEqual(self.export(model), "")
        want = model.fit(X, Y, epochs=3, shuffle=False, verbose=0).history["loss"]
        with tpcc.compile(self.folder, threads=1) as exported:
            self.assert_close(np.array(exported.fit(X, Y, epochs=3, shuffle=False)["loss"]), np.array(want))
            self.assertEqual(len(exported.parameters), len(model.weights))
            for name, weight in zip(exported.parameters, model.get_weights(), strict=True):
                self.assert_close(exported.read(name), weight)
        self.assertIn("after 3 iterations is not exported", self.export(model, check=False))
        self.assertIn("if they are one layer", self.import_json(json.loads(model.to_json())))

    def test_cross_entropy_of_scores_that_are_no_softmax(self):
        smoothed = keras.losses.CategoricalCrossentropy(label_smoothing=0.2)
        for loss in (smoothed, "sparse_categorical_crossentropy"):
            self.export(dense(loss=loss, activation="exponential"))

    def test_mixed_precision_is_named_as_a_flag(self):
        model = dense(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), dtype="mixed_bfloat16")
        said = self.export(model)
        self.assertIn("--autocast bf16", said)
        self.assertIn("LossScaleOptimizer", said)

    def test_what_was_changed_later_is_refused_by_name(self):
        class Steady(keras.optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return 0.1

            def get_config(self):
                return {}

        changes = {
            "'lora_rank'": lambda model: model.layers[0].enable_lora(1),
            "int8": lambda model: model.layers[0].quantize("int8"),
            "'train_step'": lambda model: setattr(model, "train_step", print),
            "'compute_loss'": lambda model: setattr(model, "compute_loss", print),
            "'call'": lambda model: setattr(model.layers[0], "call", abs),
            "'update_step'": lambda model: setattr(model.optimizer, "update_step", print),
            "'add_loss'": lambda model: model.add_loss(keras.ops.ones(())),
            "'fc.kernel' has a 'constraint'": lambda model: setattr(
                model.layers[0].kernel, "constraint", keras.constraints.NonNeg()
            ),
            "'fc.bias' has a 'regularizer'": lambda model: setattr(
                model.layers[0].bias, "regularizer", keras.regularizers.OrthogonalRegularizer()
            ),
            "is a Steady": lambda model: setattr(model.optimizer, "learning_rate", Steady()),
            "'clipvalue'": lambda model: setattr(model.optimizer, "clipvalue", 1.0),
            "nadam": lambda model: setattr(model, "optimizer", keras.optimizers.Nadam()),
        }
        for cause, change in changes.items():
            with self.subTest(cause):
                model = dense()
                change(model)
                self.assert_refused(model, cause)
        model = attention_model()
        model.layers[1].query_dense.enable_lora(1)
        self.assert_refused(model, "'heads.query' sets 'lora_rank'")

    def test_another_epsilon_is_refused_where_the_loss_clips_by_it(self):
        self.addCleanup(keras.config.set_epsilon, keras.config.epsilon())
        keras.config.set_epsilon(0.01)
        self.assert_refused(dense(loss=keras.losses.BinaryCrossentropy()), "epsilon")

    def test_settings_that_tpcc_lacks_are_refused_by_name(self):
        for key, value in {"use_ema": True, "gradient_accumulation_steps": 2, "clipnorm": 1.0}.items():
            self.assert_refused(dense(keras.optimizers.Adam(**{key: value})), key)
        self.assert_refused(dense(loss=keras.losses.MeanSquaredError(reduction=None)), "reduction")
        model = dense()
        model.compile("sgd", "mse", weighted_metrics=["mae"])
        self.assert_refused(model, "weighted_metrics")

    def test_what_only_carries_a_name_of_keras_is_refused(self):
        @functools.wraps(keras.activations.relu)
        def relu(x):
            return -x

        def mean_squared_error(y_true, y_pred):
            return y_true * y_pred

        class Adam(keras.optimizers.Adam):
            pass

        class Sequential(keras.Sequential):
            pass

        measured = dense()
        measured.compile("sgd", "mse", metrics=[mean_squared_error])
        subclassed = Sequential([keras.Input((3,)), layers.Dense(1)])
        for model in (
            dense(activation=relu),
            dense(loss=mean_squared_error),
            dense(Adam()),
            measured,
            subclassed,
        ):
            self.assert_refused(model, "not Keras's own")


def planted(right, wrong):
    """Has the importer follow a wrong rule."""
    import_model = Session.import_model

    def import_wrongly(session, source, flags, path):
        import_model(session, source, flags, path)
        text = Path(path).read_text()
        assert right in text
        Path(path).write_text(text.replace(right, wrong))

    return mock.patch.object(Session, "import_model", import_wrongly)


class OwnCheck(KerasCase):
    def test_a_planted_wrong_rule_is_caught_at_the_first_value_that_differs(self):
        detached = '{"out": "fc", "op": "detach", "in": ["fc"]}, {"out": "fc", "op": "add"'
        rules = {
            "'output' is": ('"op": "tanh"', '"op": "sin"'),
            "'loss' is": ('"mse_loss"', '"l1_loss"'),
            "'grad.fc.kernel' is": ('{"out": "fc", "op": "add"', detached),
            "at another size": ('"in": ["targets"], "shape": ["B"', '"in": ["targets"], "shape": [3'),
        }
        for cause, rule in rules.items():
            with self.subTest(cause), planted(*rule), self.assertRaisesRegex(tpcc.MismatchError, cause):
                tpcc.from_keras(dense(activation="tanh"), self.folder)
            self.assertEqual(list(self.folder.parent.iterdir()), [])
        uncompiled = keras.Sequential([keras.Input((3,)), layers.Dense(3, name="fc")])
        with (
            planted(*rules["'grad.fc.kernel' is"]),
            self.assertRaisesRegex(tpcc.MismatchError, "grad.fc.kernel"),
        ):
            tpcc.from_keras(uncompiled, self.folder)

    def test_a_failed_export_leaves_an_earlier_one(self):
        self.export(dense(), check=False)
        before = {file: file.read_bytes() for file in self.folder.iterdir()}
        with planted('"mse_loss"', '"l1_loss"'), self.assertRaises(tpcc.MismatchError):
            tpcc.from_keras(dense(), self.folder)
        with self.assertRaisesRegex(tpcc.BadInputError, r"has the shape \[4, 2\]"):
            tpcc.from_keras(dense(), self.folder, example_inputs=X[:, :2])
        self.assertEqual({file: file.read_bytes() for file in self.folder.iterdir()}, before)

    def test_a_model_with_dropout_and_ids_passes_and_is_left_as_it_was(self):
        ids = keras.Input((None,))
        h = layers.Embedding(3, 4)(ids) + layers.Embedding(9, 4)(ids)
        h = layers.GlobalAveragePooling1D()(layers.Dropout(0.5)(h), mask=ids)
        model = keras.Model(ids, layers.Dense(1, "sigmoid")(h))
        model.compile("adam", "binary_crossentropy", metrics=["accuracy"])

        def state():
            variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
            return model.to_json(), [variable.numpy().tolist() for variable in variables]

        before = state()
        self.export(model)
        self.assertEqual(state(), before)
        self.assertTrue(all(getattr(weight.value, "grad", None) is None for weight in model.weights))

    def test_a_model_that_is_sure_of_itself_passes_and_is_still_checked(self):
        for activation, loss in (("softmax", "categorical_crossentropy"), ("sigmoid", "binary_crossentropy")):
            model = dense(loss=loss, activation=activation)
            model.set_weights([300 * weight for weight in model.get_weights()])
            self.export(model)
        with planted('"softplus"', '"relu"'), self.assertRaisesRegex(tpcc.MismatchError, "'loss' is"):
            tpcc.from_keras(model, self.folder)

    def test_a_padded_query_raises_no_alarm(self):
        x, kept = keras.Input((3, 2)), keras.Input((3,))
        pairs = layers.Reshape((3, 1))(kept) * layers.Reshape((1, 3))(kept)
        model = keras.Model([x, kept], layers.MultiHeadAttention(1, 2)(x, x, attention_mask=pairs))
        said = self.warnings_of(lambda: tpcc.from_keras(model, self.folder))
        self.assertEqual("gradients were not checked" in said, keras.backend.backend() == "torch")

    def test_an_example_that_cannot_be_made_up_is_asked_for(self):
        ids = keras.Input((2,), dtype="int32")
        model = keras.Model(ids, layers.Embedding(3, 2)(ids - 100))
        self.assertIn("give example_inputs", self.warnings_of(lambda: tpcc.from_keras(model, self.folder)))
        self.export(model, example_inputs=np.array([[100, 102]]))


class UnderJax(unittest.TestCase):
    @unittest.skipIf(keras.backend.backend() == "jax", "this is the run under jax")
    def test_the_same_holds(self):
        command = [sys.executable, "-W", "ignore", __file__, "Calls", "LiveModel", "OwnCheck"]
        run = subprocess.run(
            command, env=os.environ | {"KERAS_BACKEND": "jax"}, capture_output=True, text=True, check=False
        )
        self.assertEqual(run.returncode, 0, run.stderr)


if __name__ == "__main__":
    unittest.main()
