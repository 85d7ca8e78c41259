"""Keras's convolutional and recurrent layers. from_keras holds each export to Keras's own results."""

import numpy as np
import tpcc
from test_keras_fit import RANDOM, TrainingCase
from test_keras_meaning import keras, layers


class Layers(TrainingCase):
    def export_each(self, shape, *parts):
        """Each on one input. The check compares every output, and the gradients."""
        x = keras.Input(shape)
        self.export(keras.Model(x, keras.tree.flatten([part(x) for part in parts])))

    def test_windows_over_an_open_length(self):
        self.export_each(
            (None, 4),
            layers.Conv1D(2, 4, 3, "same", groups=2),
            layers.Conv1D(2, 3, padding="causal", dilation_rate=2, use_bias=False),
            layers.SeparableConv1D(3, 2, 2, depth_multiplier=2),
            layers.Conv1DTranspose(2, 2, 3),
            layers.MaxPooling1D(3, 2, "same"),
            layers.ZeroPadding1D((1, 2)),
            layers.Cropping1D((2, 0)),
            layers.UpSampling1D(3),
        )

    def test_images_and_volumes(self):
        self.export_each(
            (6, 5, 4),
            layers.DepthwiseConv2D((2, 3), padding="same", depth_multiplier=2, activation="tanh"),
            layers.Conv2DTranspose(3, (3, 4), 2, "same"),
            layers.AveragePooling2D((3, 2), padding="same"),
            layers.UpSampling2D((2, 3), interpolation="bilinear"),
            layers.ZeroPadding2D(((0, 1), (2, 3))),
            layers.GlobalMaxPooling2D(keepdims=True),
            layers.GroupNormalization(2),
            layers.Permute((3, 1, 2)),
        )
        self.export_each((3, 4, 3, 2), layers.Conv3D(2, (2, 3, 1)), layers.GlobalAveragePooling3D())

    def test_recurrent_layers_with_their_states(self):
        def decoder(x):
            _, *states = layers.LSTM(3, return_state=True)(x)
            return layers.LSTM(3, "relu", return_sequences=True)(x, initial_state=states)

        drawn = {"bias_initializer": "random_normal"}
        self.export_each(
            (None, 2),
            decoder,
            layers.Bidirectional(layers.GRU(2, return_sequences=True, return_state=True, **drawn), "ave"),
            layers.SimpleRNN(2, use_bias=False, return_sequences=True, go_backwards=True, dropout=0.5),
        )

    def test_what_a_recurrent_layer_lacks_is_refused_by_name(self):
        x = keras.Input((3, 2), batch_size=2)
        refused = {
            "'a' sets 'recurrent_dropout'": layers.LSTM(2, recurrent_dropout=0.1, name="a")(x),
            "'b' sets 'stateful'": layers.SimpleRNN(2, stateful=True, name="b")(x),
            "'c' turns 'reset_after' off": layers.GRU(2, reset_after=False, name="c")(x),
            "'d.forward_e' has the activation 'elu'": layers.Bidirectional(
                layers.GRU(2, "elu", name="e"), name="d"
            )(x),
        }
        self.assert_refused(keras.Model(x, list(refused.values())), *refused)


class Training(TrainingCase):
    def test_a_convolutional_net_follows_keras_and_returns_its_weights(self):
        model = keras.Sequential(
            [
                keras.Input((12, 12, 1)),
                layers.Rescaling(1 / 255),
                layers.Conv2D(4, 3, use_bias=False),
                layers.BatchNormalization(momentum=0.8),
                layers.Activation("relu"),
                layers.MaxPooling2D(),
                layers.Conv2D(6, 3, 2, "same", activation="relu"),
                layers.BatchNormalization(trainable=False),
                layers.Flatten(),
                layers.Dense(10, "softmax"),
            ]
        )
        model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
        images = RANDOM.integers(256, size=(20, 12, 12, 1)).astype(np.float32)
        labels = keras.utils.to_categorical(RANDOM.integers(10, size=20), 10)
        self.assert_follows(model, images, labels, check=True, validation_split=0.25)

    def test_an_lstm_classifier_follows_keras_and_returns_its_weights(self):
        model = keras.Sequential(
            [
                keras.Input((None,), dtype="int32"),
                layers.Embedding(20, 4),
                layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
                layers.LSTM(3),
                layers.Dense(1, "sigmoid"),
            ]
        )
        model.compile("rmsprop", "binary_crossentropy", metrics=["accuracy"])
        self.assert_follows(model, RANDOM.integers(20, size=(10, 6)), RANDOM.integers(2, size=10))

    def test_spatial_dropout_drops_whole_channels(self):
        model = keras.Sequential(
            [
                keras.Input((4, 1)),
                layers.SpatialDropout1D(0.5),
                layers.Dense(1, use_bias=False, kernel_initializer="ones"),
            ]
        )
        model.compile(keras.optimizers.SGD(0.0), "mse")
        self.export(model, check=False)
        with tpcc.compile(self.folder, threads=1) as exported:
            losses = {exported.step(np.ones((1, 4, 1)), np.zeros((1, 4)))["loss"] for _ in range(20)}
        self.assertEqual(losses, {0, 4})
