"""Has FuxiCTR build vocabularies for a Criteo-shaped file and encode it. Prints the number of ids."""

import json
import sys
import tempfile

from fuxictr.preprocess import FeatureProcessor, build_dataset

numbers = {"name": [f"I{n}" for n in range(1, 14)], "dtype": "float", "type": "numeric", "normalizer": "StandardScaler"}
ids = {"name": [f"C{n}" for n in range(1, 27)], "dtype": "str", "type": "categorical"}
file = json.loads(sys.argv[1])["train"]
with tempfile.TemporaryDirectory() as folder:
    columns = [numbers | {"active": True}, ids | {"active": True}]
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, dataset_id="benchmark", data_root=folder)
    build_dataset(processor, train_data=file, data_format=file.rpartition(".")[2], min_categr_count=1)
print(sum(feature.get("vocab_size", 0) for feature in processor.feature_map.features.values()))
