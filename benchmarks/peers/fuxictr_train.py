"""Prints FuxiCTR's training rate on a Parquet file of ids. Its zoo is not on PyPI, so DeepFM is built here."""

import os
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.dataloaders import RankDataLoader
from fuxictr.pytorch.layers import FactorizationMachine, FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel


class DeepFM(BaseModel):
    def __init__(self, features: FeatureMap, folder: str) -> None:
        super().__init__(features, verbose=0, model_root=folder, metrics=["AUC"])
        self.vectors, self.machine = FeatureEmbedding(features, 10), FactorizationMachine(features)
        self.network = MLP_Block(10 * features.num_fields, hidden_units=[400] * 3, output_dim=1)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = self.get_inputs(batch)
        vectors = self.vectors(ids)
        return {"y_pred": torch.sigmoid(self.machine(ids, vectors) + self.network(vectors.flatten(1)))}


def main(path: str, epochs: int, folder: str) -> float:
    frame = pd.read_parquet(path)
    features = FeatureMap("benchmark", folder)
    for name in frame.columns.drop("label"):
        frame[name] = frame[name].factorize()[0] + 1
        size = int(frame[name].max()) + 1
        features.features[name] = {"type": "categorical", "source": "", "vocab_size": size, "padding_idx": 0}
    features.labels, features.num_fields = ["label"], len(features.features)
    features.set_column_index()
    frame.to_parquet(f"{folder}/train.parquet")
    np.savez(f"{folder}/train.npz", **{name: column.to_numpy() for name, column in frame.items()})
    model = DeepFM(features, folder)
    model._max_gradient_norm, model._total_steps, model._eval_steps = 10.0, 0, 10**9  # as `fit`, less validation
    model._stop_training = False
    rates = []
    for form in ("npz", "parquet"):  # it has a loader for each, and the faster counts
        options = {"batch_size": 4096, "shuffle": True, "data_format": form, "num_workers": 0}
        batches, _ = RankDataLoader(features, stage="train", train_data=f"{folder}/train.{form}", **options)
        started = time.perf_counter()
        for _ in range(epochs):
            model.train_epoch(batches)
        rates.append(epochs * len(frame) / (time.perf_counter() - started))
    return max(rates)


if __name__ == "__main__":
    torch.set_num_threads(int(os.environ["THREADS"]))
    with tempfile.TemporaryDirectory() as scratch:
        print(main(sys.argv[1], int(sys.argv[2]), scratch))
