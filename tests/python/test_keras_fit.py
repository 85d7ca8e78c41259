"""Keras's habits in training: callbacks, weights of rows, regularisers, optimizers and schedules."""

import json

import numpy as np
import tpcc
from test_keras_meaning import KerasCase, dense, keras, layers

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 12, 3)).astype(np.float32)
FIT = {"batch_size": 5, "shuffle": False, "verbose": 0}


class TrainingCase(KerasCase):
    def compiled(self, model, check=False):
        self.export(model, check=check)
        return self.enterContext(tpcc.compile(self.folder, threads=1))

    def assert_follows(self, model, x, y, epochs=2, check=False, callbacks=list, **settings):
        """Keras's history, and the weights that it ends with. Each side makes callbacks of its own."""
        exported = self.compiled(model, check)
        wanted = model.fit(x, y, epochs=epochs, callbacks=callbacks(), **FIT, **settings).history
        history = exported.fit(x, y, epochs=epochs, callbacks=callbacks(), **FIT, **settings)
        weights = model.get_weights()
        for name, values in wanted.items():
            np.testing.assert_allclose(history[name], values, rtol=2e-4, err_msg=name)
        model.set_weights([np.zeros_like(weight) for weight in weights])
        tpcc.to_keras(exported, model)
        for variable, got, want in zip(model.weights, model.get_weights(), weights, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=2e-5, err_msg=variable.path)
        return history


class Callbacks(TrainingCase):
    def test_rates_are_set_and_a_run_stops_early_with_its_best_weights(self):
        def callbacks():
            return [
                keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr * 2),
                keras.callbacks.ReduceLROnPlateau(factor=0.9, patience=1),
                keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            ]

        history = self.assert_follows(dense(), X, Y, 20, callbacks=callbacks, validation_data=(X, -3 * Y))
        self.assertLess(len(history["loss"]), 20)
        self.assertIn("learning_rate", history)

    def test_they_are_called_in_keras_order_with_its_logs(self):
        class Listener(keras.callbacks.Callback):
            def __init__(self):
                self.calls, self.losses = [], []

            def on_epoch_begin(self, epoch, logs):
                self.calls.append(f"epoch {epoch} of {self.params['epochs']}")

            def on_train_batch_begin(self, batch, logs):
                self.calls.append(f"batch {batch} of {self.params['steps']}")

            def on_train_batch_end(self, batch, logs):
                self.losses.append(logs["loss"])

            def on_train_end(self, logs):
                self.calls.append("end")

        listeners = [Listener(), Listener()]
        self.assert_follows(dense(), X, Y, callbacks=lambda: [listeners[bool(listeners[0].calls)]])
        self.assertEqual(listeners[1].calls, listeners[0].calls)
        np.testing.assert_allclose(listeners[1].losses, listeners[0].losses, rtol=1e-4)

    def test_they_go_on_from_the_epoch_that_a_run_resumes_at(self):
        exported, run = self.compiled(dense()), self.folder.parent / "run"
        rates = keras.callbacks.LearningRateScheduler(lambda epoch, lr: 0.1**epoch)
        exported.fit(X, Y, epochs=2, folder=run, callbacks=[rates], **FIT)
        history = exported.fit(X, Y, epochs=4, folder=run, resume=True, callbacks=[rates], **FIT)
        np.testing.assert_allclose(history["learning_rate"], [1e-2, 1e-3], rtol=1e-6)

    def test_they_can_watch_accuracy_and_cannot_lose_a_write(self):
        model = keras.Sequential([keras.Input((3,)), layers.Dense(2, "softmax", name="fc")])
        model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy", metrics=["accuracy"])
        exported, labels = self.compiled(model), np.arange(12) % 2
        stop = keras.callbacks.EarlyStopping("val_accuracy", patience=1)
        history = exported.fit(X, labels, epochs=9, validation_data=(X, labels), callbacks=[stop])
        self.assertEqual(len(history["loss"]), 2)
        writer = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: writer.model.get_layer("fc").bias.assign([1, 1])
        )
        with self.assertRaisesRegex(tpcc.UnsupportedError, "which are a copy"):
            exported.fit(X, labels, callbacks=[writer])

    def test_a_checkpoint_is_a_keras_file(self):
        exported, path = self.compiled(dense()), self.folder / "at_{epoch}.keras"
        exported.fit(X, Y, epochs=2, callbacks=[keras.callbacks.ModelCheckpoint(path)])
        saved = keras.models.load_model(self.folder / "at_2.keras")
        np.testing.assert_array_equal(saved.get_weights()[0], exported.read("fc.kernel"))
        with self.assertRaisesRegex(tpcc.BadInputError, "takes Keras's, not function"):
            exported.fit(X, Y, callbacks=[lambda event: False])

    def test_weights_go_back_only_into_a_model_that_fits(self):
        exported = self.compiled(dense())
        others = {
            "no weight for fc.kernel": [layers.Dense(3)],
            "no parameter for": [layers.Dense(3, name="fc"), layers.Dense(1)],
            "has the shape": [layers.Dense(2, name="fc")],
        }
        for cause, stack in others.items():
            with self.assertRaisesRegex(tpcc.BadInputError, cause):
                tpcc.to_keras(exported, keras.Sequential([keras.Input((3,)), *stack]))


class Losses(TrainingCase):
    def test_regularisers_of_weights_and_activities(self):
        penalty = keras.regularizers.L1L2(0.1, 0.2)
        model = dense(kernel_regularizer=penalty, activity_regularizer="l2", bias_initializer="ones")
        model.layers[0].bias.regularizer = keras.regularizers.L1(0.05)
        self.assert_follows(model, X, Y, check=True, validation_data=(Y, X))

    def test_weights_of_rows_and_of_classes(self):
        weights, classes = RANDOM.random(12), RANDOM.integers(3, size=12)
        smoothed = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
        self.assert_follows(dense(), X, Y, sample_weight=weights, validation_data=(Y, X, weights))
        model = dense(loss=smoothed, activation="exponential")
        self.assert_follows(model, X, np.eye(3)[classes], class_weight={0: 3, 2: 0.5})
        model = keras.Sequential([keras.Input((3, 1)), layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        x, y, each = X[..., None], np.tile(classes, (3, 1)).T, np.tile(weights, (3, 1)).T
        self.assert_follows(model, x, y, sample_weight=each * [1, 2, 3])
        exported = self.compiled(model)
        self.assertEqual(
            exported.evaluate(x, y, sample_weight=weights), exported.evaluate(x, y, sample_weight=each)
        )


class Optimizers(TrainingCase):
    def test_each_follows_keras_on_a_schedule(self):
        optimizers, schedules = keras.optimizers, keras.optimizers.schedules
        for optimizer in (
            optimizers.SGD(
                schedules.CosineDecay(0.0, 5, 0.1, warmup_target=0.1, warmup_steps=2), 0.9, True, 0.1
            ),
            optimizers.Adam(schedules.PiecewiseConstantDecay([1, 4], [0.01, 0.1, 0.03]), amsgrad=True),
            optimizers.RMSprop(schedules.ExponentialDecay(0.1, 2, 0.5, True), 0.8, 0.5, 0.01, True, 0.1),
            optimizers.RMSprop(schedules.CosineDecayRestarts(0.1, 2, m_mul=0.5)),
            optimizers.Adagrad(schedules.PolynomialDecay(0.1, 4, 0.01, 2, cycle=True), weight_decay=0.1),
            optimizers.Lion(schedules.InverseTimeDecay(0.1, 2, 0.5), weight_decay=0.1),
        ):
            with self.subTest(keras.saving.serialize_keras_object(optimizer)):
                self.assert_follows(dense(optimizer), X, Y, epochs=3)

    def test_a_formula_that_goes_wrong_stops_the_run_with_its_step(self):
        self.export(dense(), check=False)
        graph = self.graph()
        graph["train"]["lr_factor"] = "2.5 - step"
        (self.folder / "model.json").write_text(json.dumps(graph))
        with tpcc.compile(self.folder, threads=1) as exported:
            self.assertAlmostEqual(exported.step(X, Y)["lr"], 0.015)
            with self.assertRaisesRegex(tpcc.BadInputError, "'lr_factor' is -0.5 at step 3"):
                exported.fit(X, Y, epochs=3)
