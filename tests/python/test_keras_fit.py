"""Keras's habits in training: callbacks, weights of rows, regularisers, optimizers and schedules."""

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
