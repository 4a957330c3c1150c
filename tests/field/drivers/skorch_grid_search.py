"""Searches the learning rate of a skorch classifier with scikit-learn's cross-validation."""

import torch
from common import clusters, run, show_training
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetClassifier
from torch import nn


class Perceptron(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 5))


def main():
    points, labels = clusters(4096, 64, 5)
    net = NeuralNetClassifier(
        Perceptron,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        batch_size=256,
        max_epochs=4,
        verbose=0,
    )
    search = GridSearchCV(net, {"lr": [3e-4, 3e-3]}, cv=2, scoring="neg_log_loss")
    best = search.fit(points.numpy(), labels.numpy()).best_estimator_
    show_training(
        [float(loss) for loss in best.history[:, "train_loss"]], best.module_.parameters()
    )
    print("scores", search.cv_results_["mean_test_score"].tolist())


if __name__ == "__main__":
    run(main)
