"""`scarabs tokenizer`: from files to a published folder, without a job."""

from collections.abc import Sequence
from contextlib import closing
from typing import Annotated

from pydantic import Field

from scarabs.cluster.backends import Shared
from scarabs.cluster.selection import backend_for
from scarabs.core.console import say
from scarabs.core.errors import InputError, disk_errors
from scarabs.core.job import Cluster, Job, Reading
from scarabs.core.job_file import apply_overrides, is_override
from scarabs.core.settings.base import Settings, Whole, parse
from scarabs.core.settings.tokenizer import TokenizerSettings
from scarabs.core.storage import Place, refuse_other_files
from scarabs.core.submitted import persistent_output
from scarabs.data.choosing import chosen_rows
from scarabs.data.formats.file import File
from scarabs.data.inputs import cut_into_pieces, open_sources, require_columns
from scarabs.data.layout import TRAIN
from scarabs.data.splits import Share
from scarabs.inference.protected import refuse_replacing
from scarabs.pretrained.tokenizer.chat import CHAT_TEMPLATE
from scarabs.pretrained.tokenizer.pieces import MODEL_FILE, model_format
from scarabs.pretrained.tokenizer.training import train_tokenizer

_TEMPLATE_FILE = "chat_template.jinja"
_FILES = (MODEL_FILE, "tokenizer.json", "tokenizer_config.json", _TEMPLATE_FILE)


class _Keys(Settings):
    """The keys of a job that the command takes too."""

    seed: Annotated[Whole, Field(lt=2**63)] = Job.model_fields["seed"].default
    data: Reading = Field(default_factory=Reading)
    cluster: Cluster = Field(default_factory=Cluster)


def make_tokenizer(arguments: Sequence[str], column: str, settings: TokenizerSettings, output: str) -> None:
    keys = parse(_Keys, apply_overrides({}, filter(is_override, arguments)))
    model_format()  # says what to install before Ray starts
    paths = [path for path in arguments if not is_override(path)]
    training = chosen_rows(paths, "INPUT", keys.data, "documents", [TRAIN], None)
    sources = open_sources(training, "INPUT", keys.data, "documents")
    require_columns(sources, [column], "which --column names")
    folder = Place.of(persistent_output(output, "--output"))
    _refuse_other_output(folder)
    files = [source.place for source in sources if isinstance(source, File)]
    refuse_replacing(folder, files)
    shares = [Share("train", piece) for piece in cut_into_pieces(sources)]
    with closing(backend_for(keys.cluster)) as backend:
        mapper = backend.mapper(Shared({"INPUT": files}))
        with disk_errors(folder), folder.publishing(last="tokenizer_config.json") as staging:
            lines = train_tokenizer(shares, [column], settings, keys.seed, mapper, staging)
    say("\n".join([*lines, f"Wrote the tokenizer to {folder}."]))


def _refuse_other_output(folder: Place) -> None:
    refuse_other_files(folder, _FILES, "--output")
    template = folder / _TEMPLATE_FILE
    if folder.sizes() and not (template.exists() and template.read_bytes() == CHAT_TEMPLATE.encode()):
        raise InputError(f"--output {folder} holds a tokenizer that was edited or made elsewhere. Name a new folder.")
