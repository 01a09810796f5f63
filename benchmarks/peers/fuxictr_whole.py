"""FuxiCTR from raw files until the scored rows reach an AUC. Prints the epochs and that AUC."""

import json
import sys
import tempfile

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from fuxictr.preprocess import FeatureProcessor, build_dataset
from fuxictr.pytorch.dataloaders import RankDataLoader
from fuxictr_deepfm import DeepFM


class UntilGoodEnough(DeepFM):
    def checkpoint_and_earlystop(self, logs: dict[str, float]) -> None:
        super().checkpoint_and_earlystop(logs)
        self._stop_training |= logs["AUC"] >= job["enough"]


def as_npz(file: str) -> str:
    frame = pd.read_parquet(file)
    np.savez(file, **{name: column.to_numpy() for name, column in frame.items()})
    return f"{file}.npz"


job = json.loads(sys.argv[1])
names = [name for name in pq.read_schema(job["train"]).names if name != "label"]
columns = [{"name": names, "dtype": "int", "type": "categorical", "active": True}]
with tempfile.TemporaryDirectory() as folder:
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, dataset_id="benchmark", data_root=folder)
    files = build_dataset(processor, job["train"], job["valid"], data_format="parquet", min_categr_count=1)[:2]
    loader = {"data_format": "parquet"}
    if job["best"]:
        files, loader = map(as_npz, files), {"data_format": "npz", "num_workers": 0}
    batches, held = RankDataLoader(processor.feature_map, "train", *files, batch_size=4096, **loader)
    model = UntilGoodEnough(processor.feature_map, folder, job)
    model._early_stop_patience = 3
    model.fit(batches, epochs=100, validation_data=held)
    print(json.dumps([model._epoch_index + 1, float(model._best_metric)]))
