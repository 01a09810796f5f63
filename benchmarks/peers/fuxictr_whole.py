"""FuxiCTR from raw files until a validation AUC. Prints the epochs and the test AUC."""

import json
import sys
import tempfile

import pyarrow.parquet as pq
from fuxictr.preprocess import FeatureProcessor, build_dataset
from fuxictr.pytorch.dataloaders import RankDataLoader
from fuxictr_deepfm import DeepFM


class UntilGoodEnough(DeepFM):
    def checkpoint_and_earlystop(self, logs: dict[str, float]) -> None:
        super().checkpoint_and_earlystop(logs)
        self._stop_training |= logs["AUC"] >= job["enough"]


job = json.loads(sys.argv[1])
names = [name for name in pq.read_schema(job["train"]).names if name != "label"]
columns = [{"name": names, "dtype": "int", "type": "categorical", "active": True}]
with tempfile.TemporaryDirectory() as folder:
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, dataset_id="benchmark", data_root=folder)
    files = build_dataset(processor, job["train"], job["valid"], job["test"], data_format="parquet", min_categr_count=1)
    loaders = RankDataLoader(processor.feature_map, "both", *files, batch_size=4096, data_format="parquet")
    model = UntilGoodEnough(processor.feature_map, folder, job)
    model._early_stop_patience = 3
    model.fit(loaders[0], epochs=100, validation_data=loaders[1])
    print(json.dumps([model._epoch_index + 1, float(model.evaluate(loaders[2])["AUC"])]))
