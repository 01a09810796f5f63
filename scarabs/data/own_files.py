"""What scarabs itself wrote among the data. A folder or a glob never takes it as input.

It is known by what lies beside it, not by the job's `output_dir`, so that this holds for any command and any run.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile

from scarabs.core.storage import Place
from scarabs.data.source import Source

PREPROCESSING_FILE = "preprocessing.json"  # written last and removed first, so it marks a model as whole
PREDICTIONS_SIGNATURE = b"scarabs predict\n"  # in the `_SUCCESS` of a folder of parts
_IN_A_RUN = re.compile(
    r"(job\.yaml|run\.json|result\.json|metrics\.jsonl|report\.html|choices(-.*)?\.parquet|sweep\.json|trials\.csv)$"
    r"|(model|checkpoints|tensorboard|final|base|origin|trials|again-\d+)/"
)
# A run that was killed early has nothing else to show whose these are.
_ANYWHERE = re.compile(
    r"(^|/)(ray\.log$|[0-9a-f]{16}-[0-9a-f]{8}/"
    r"([^/]*\.rows$|(manifest|checksums)\.json$|sample-\w+\.arrow$|choices[^/]*\.parquet$|preprocessing/|scratch/))"
)
_PREDICTED = re.compile(r"(.+_)?(prediction|probabilit(y|ies)|scores)(_.+)?")


class OwnFiles:
    def __init__(self, root: Place, exists: Callable[[str], bool]) -> None:
        """Names are relative to `root`, the folder that the user named or where a glob's wildcards begin."""
        self.root, self.exists, self._starts = root, cache(exists), dict[str, bytes]()

    def includes(self, name: str) -> bool:
        if _ANYWHERE.search(name):
            return True
        for folder in _folders_above(name):
            if _IN_A_RUN.match(name, len(folder)) and self._is_run(folder):
                return True
            if folder and (self._is_model(folder) or self._is_predictions(folder)):
                return True
        return False

    def lies_in_a_run(self, name: str) -> bool:
        return any(folder and self._is_run(folder) for folder in _folders_above(name))

    def _is_run(self, folder: str) -> bool:
        has_record = self.exists(f"{folder}run.json")
        if has_record and self.exists(f"{folder}job.yaml"):
            return True
        record = f"{folder}run.json" if has_record else f"{folder}sweep.json"
        return self.exists(record) and b'"format_version"' in self._start_of(record)

    def _is_model(self, folder: str) -> bool:
        record = f"{folder}{PREPROCESSING_FILE}"
        return self.exists(record) and (
            self.exists(f"{folder}config.json") or b"format_version" in self._start_of(record)
        )

    def _is_predictions(self, folder: str) -> bool:
        is_named_so = self.exists(f"{folder}part-00000.parquet") and self.exists(f"{folder}_SUCCESS")
        return is_named_so and self._start_of(f"{folder}_SUCCESS") == PREDICTIONS_SIGNATURE

    def _start_of(self, name: str) -> bytes:
        if name not in self._starts:
            with (self.root / name).open() as file:
                self._starts[name] = file.read(200)
        return self._starts[name]


def _folders_above(name: str) -> list[str]:
    return ["", *(name[: slash.end()] for slash in re.finditer("/", name))]


def earlier_predictions(sources: Sequence[Source]) -> list[Source]:
    """Those with the columns that `predict` adds, after columns that another of the files has without them."""
    scored = [source for source in sources if _ends_with_predictions(source.header)]
    inputs = [set(source.header) for source in sources if not _ends_with_predictions(source.header)]
    found = []
    for source in scored:
        rest = {name for name in source.header if not _PREDICTED.fullmatch(name)}
        if any(rest <= columns and not columns.issuperset(source.header) for columns in inputs):
            found.append(source)
    return found


def _ends_with_predictions(header: Sequence[str]) -> bool:
    return any(name.endswith("prediction") for name in takewhile(_PREDICTED.fullmatch, reversed(header)))
