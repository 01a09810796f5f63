"""DeepFM from FuxiCTR's layers, since its zoo is not on PyPI."""

import os
from typing import Any

import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.layers import FactorizationMachine, FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel


class DeepFM(BaseModel):
    def __init__(self, features: FeatureMap, folder: str, job: dict[str, Any]) -> None:
        torch.set_num_threads(int(os.environ["THREADS"]))
        torch.manual_seed(0)
        keys = {"embedding_regularizer": job["embedding_l2"] or None, "gpu": 0 if torch.cuda.is_available() else -1}
        super().__init__(features, verbose=0, model_root=folder, metrics=["AUC"], **keys)
        self.vectors, self.machine = FeatureEmbedding(features, 10), FactorizationMachine(features)
        layers = {"dropout_rates": job.get("dropout", 0), "batch_norm": job.get("batch_norm", False)}
        self.network = MLP_Block(10 * features.num_fields, hidden_units=[400] * 3, output_dim=1, **layers)
        self.compile("adam", "binary_crossentropy", job["learning_rate"])
        self.reset_parameters()
        self.model_to_device()

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = self.get_inputs(batch)
        vectors = self.vectors(ids)
        return {"y_pred": torch.sigmoid(self.machine(ids, vectors) + self.network(vectors.flatten(1)))}
