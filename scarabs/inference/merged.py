"""`scarabs export --format merged`: a model with its adapter folded in, which needs neither peft nor its base."""

from dataclasses import replace

from scarabs.core.checksums import CHECKSUMS_FILE, read_checksums, write_checksums
from scarabs.core.errors import InputError, disk_errors
from scarabs.core.job_paths import located
from scarabs.core.node_copies import keeping_copies
from scarabs.core.storage import Place, refuse_file_as_folder
from scarabs.pretrained.heads import CAUSAL, HEADS
from scarabs.pretrained.named import ADAPTER_FILE, ADAPTER_WEIGHTS, Named
from scarabs.pretrained.tokens import Tokens, is_tokenizer_file, processor_files
from scarabs.training.model_folder import own_files

_OF_THE_ADAPTER = (ADAPTER_FILE, ADAPTER_WEIGHTS, CHECKSUMS_FILE)


@keeping_copies()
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
        beside = {*own_files(named.folder), *filter(is_tokenizer_file, named.folder.sizes())}
        if not named.record() and named.has_tokenizer:  # another program's adapter may leave these to its base
            Tokens(named.tokenizer(), [], processor=processor_files(named)).save(Place.of(staging))
        for name in beside.difference(_OF_THE_ADAPTER, ["config.json"]):
            (named.folder / name).copy_to(Place.of(staging) / name)
        inputs = (read_checksums(named.folder) or {}).get("inputs", [])
        write_checksums(Place.of(staging), Place.of(staging).sizes(), inputs=inputs)
