"""Fits, validates and predicts with a convolutional network in Keras 3 on its torch backend."""

import os

# Keras reads both variables as it is imported.
os.environ["KERAS_BACKEND"] = "torch"
os.environ["KERAS_HOME"] = "keras_home"

import keras
import torch
from common import checksum, run, show_training, smooth_images


def main():
    keras.utils.set_random_seed(0)
    images = smooth_images(1024, 3, 32).permute(0, 2, 3, 1).numpy()
    labels = images.mean(axis=(1, 2)).argmax(axis=1)
    model = keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            keras.layers.Conv2D(16, 3, use_bias=False),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    fit = model.fit(images, labels, batch_size=32, epochs=2, validation_split=0.25, verbose=0)
    show_training(fit.history["loss"] + fit.history["val_loss"], model.parameters())
    print("predictions", checksum([torch.from_numpy(model.predict(images, verbose=0))]))


if __name__ == "__main__":
    run(main)
