"""`scarabs export --format merged`: a model with its adapter folded in, which needs neither peft nor its base."""

from dataclasses import replace

from scarabs.checksums import read_checksums, write_checksums
from scarabs.errors import InputError, disk_errors
from scarabs.job_paths import located
from scarabs.model_folder import PREPROCESSING_FILE, TOKENIZER_FILE
from scarabs.pretrained.heads import CAUSAL, HEADS
from scarabs.pretrained.sources import Named
from scarabs.storage import Place, refuse_file_as_folder

_BESIDE_THE_WEIGHTS = (PREPROCESSING_FILE, "generation_config.json", "preprocessor_config.json")


def export_merged(location: str, output: str, trusted: bool) -> None:
    named, target = Named(located(location), trusted), Place.of(output)
    refuse_file_as_folder(target, "--output")
    if target.sizes():
        raise InputError(f"--output {target} holds files. Name a new or empty folder.")
    if not (named.folder and named.adapted()):
        raise InputError(f"{location} has no adapter to fold in. A model trained without model.lora is whole already.")
    named.verify()

    from scarabs.models.loading import save_model
    from scarabs.pretrained.building import loaded

    model = loaded(replace(named, head=HEADS[named.record().get("head", CAUSAL.auto_name)]), {}, is_verified=True)
    with disk_errors(target), target.publishing(last="config.json") as staging:
        save_model(model, staging)
        for name in named.folder.sizes():
            if name in _BESIDE_THE_WEIGHTS or TOKENIZER_FILE.fullmatch(name):
                (named.folder / name).copy_to(Place.of(staging) / name)
        inputs = (read_checksums(named.folder) or {}).get("inputs", [])
        write_checksums(Place.of(staging), Place.of(staging).sizes(), inputs=inputs)
