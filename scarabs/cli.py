"""The `scarabs` command. Each command imports what it needs, so that `--help` and a job's errors are instant."""

import gc
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Literal

import typer

import scarabs
from scarabs.core.errors import InputError, TrainingError

app = typer.Typer(
    help="Train a model from raw files, on this machine or on a Ray cluster.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
GATE_FAILED = 3  # the status of an error is 1 or 2
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's folder, a checkpoint, or a hub id.")]
Inputs = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Files, folders or globs, then any settings such as data.encoding=gbk."),
]
OutputFile = Annotated[
    str, typer.Option("--output", "-o", metavar="FILE", help=".parquet, .csv, .tsv, .jsonl, or a folder of parts.")
]
OutputFolder = Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")]


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with one message and a status, not a traceback."""
    from scarabs.core.console import say

    try:
        yield
    except (InputError, TrainingError) as error:
        say(f"Error: {error}", "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as stopped:
        step = getattr(stopped, "saved_step", None)
        say("Stopped." if step is None else f"Stopped and saved at step {step:,}. The same command continues the run.")
        sys.exit(128 + getattr(stopped, "signal_number", 2))


def _show_version(asked: bool) -> None:
    if asked:
        print(scarabs.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[JOB.yaml] [KEY=VALUE]...", help="Values are YAML, and override the file's."),
    ] = None,
) -> None:
    """Train a model, or continue the run in output_dir.

    \b
    scarabs train task=ctr data.train=clicks.csv 'data.labels=[click]' output_dir=runs/clicks
    """
    from scarabs.core.job_file import job_from_arguments

    with plain_errors():
        job = job_from_arguments(arguments or [])
        scarabs.train(job)


@app.command()
def tune(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[JOB.yaml] [KEY=VALUE]...", help="As for train. The search is the section tune."),
    ] = None,
) -> None:
    """Search over a job's settings, or continue the search in output_dir.

    \b
    scarabs tune job.yaml tune.trials=16
    """
    from scarabs.core.job_file import job_from_arguments

    with plain_errors():
        job = job_from_arguments(arguments or [])
        scarabs.tune(job)


@app.command()
def inspect(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[JOB.yaml] [KEY=VALUE]...", help="As for train.")
    ] = None,
) -> None:
    """Show what training would see, without training."""
    from scarabs.core.job_file import job_from_arguments

    with plain_errors():
        job = job_from_arguments(arguments or [])
        from scarabs.commands.inspection import inspect

        inspect(job)


def _write(model: str, inputs: Sequence[str], output: str, side: str | None = None) -> None:
    from scarabs.core.console import say
    from scarabs.core.submitted import persistent_output
    from scarabs.inference.batch import write_predictions
    from scarabs.inference.opening import ModelRequest

    with plain_errors():
        opening, output = ModelRequest.of(model, inputs, side), persistent_output(output, "--output")
        say(f"Wrote {write_predictions(opening, output):,} rows to {output}.")


@app.command()
def predict(model: Model, inputs: Inputs, output: OutputFile) -> None:
    """Write each input row with its prediction."""
    _write(model, inputs, output)


@app.command()
def embed(
    model: Model,
    side: Annotated[str, typer.Argument(metavar="SIDE", help="user or item; or for text, its column.")],
    output: OutputFile,
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="[INPUT]...", help="As for predict. None: the model's catalogue.")
    ] = None,
) -> None:
    """Write a two-tower model's vector of each user, item or text."""
    _write(model, inputs or [], output, side)


@app.command()
def models(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One model, in full.")] = None) -> None:
    """List the models, with their papers and settings."""
    from scarabs.core.zoo.listing import show_model, show_models

    with plain_errors():
        show_model(name) if name else show_models()


@app.command()
def evaluate(model: Model, inputs: Inputs) -> None:
    """Print a model's metrics on labelled rows, as JSON."""
    from scarabs.inference import batch
    from scarabs.inference.opening import ModelRequest

    with plain_errors():
        print(json.dumps(batch.evaluate(ModelRequest.of(model, inputs))))


@app.command()
def compare(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="The reference, then the others, then any settings as for evaluate."),
    ],
    on: Annotated[list[str], typer.Option(metavar="INPUT", help="Labelled rows. May be repeated; quote a glob.")],
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also compare within each of its slices.")] = None,
    unit: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Resample its values, such as users, with all their rows.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="For the gate and the table of slices: the task's first.")
    ] = None,
    gate: Annotated[
        Literal["better", "as-good", "not-worse"] | None,
        typer.Option(help="Exit with status 3 unless each model is shown better, shown as good, or not shown worse."),
    ] = None,
    tolerance: Annotated[float, typer.Option(metavar="X", help="How much of the metric a gate lets a model lose.")] = 0,
    confidence: Annotated[float, typer.Option(metavar="P", help="Of the intervals.")] = 0.95,
    resamples: Annotated[int | None, typer.Option(metavar="N", help="1,000, or fewer for a large input.")] = None,
    max_slices: Annotated[int, typer.Option(metavar="N", help="Further values are joined.")] = 20,
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Compare models on the same rows, with paired bootstrap intervals.

    \b
    scarabs compare runs/live runs/new --on test.csv --by country --gate not-worse
    """
    from scarabs.inference.comparison.driver import compare_files

    asked = {"by": by, "unit": unit, "metric": metric, "gate": gate, "tolerance": tolerance, "seed": seed}
    asked |= {"confidence": confidence, "resamples": resamples, "max_slices": max_slices}
    with plain_errors():
        comparison = compare_files(models, on, asked)
    print(json.dumps(comparison.to_dict()) if as_json else comparison)
    if comparison.passed is False:
        sys.exit(GATE_FAILED)


@app.command()
def serve(
    model: Model,
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The task's own, such as top_k or beams.")
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535)] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in, and needs a key.")
    ] = "127.0.0.1",
    replicas: Annotated[int, typer.Option(metavar="N", min=1, help="Copies of the model.")] = 1,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0.001, help="The most for one request.")] = 60,
    ranker: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model for ctr, to order what a retrieval model finds.")
    ] = None,
    candidates: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10_000, help="How many items the ranker gets: 200.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="The most tokens of a prompt and its answer, under /v1.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="SCARABS_API_KEY", help="What clients must send. Or set SCARABS_API_KEY."),
    ] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Let other machines in without a key.")] = False,
) -> None:
    """Answer POST /predict until stopped. Recommenders add /recommend and /rank, and language models OpenAI's /v1."""
    from scarabs.core.location import as_location
    from scarabs.inference.serving.access import checked_key
    from scarabs.inference.serving.options import ServerOptions

    with plain_errors():
        host = host.strip("[]")
        key = checked_key(api_key, host, no_api_key)
        from scarabs.inference.opening import ModelRequest
        from scarabs.inference.serving.server import serve_until_stopped

        opening, ranking = ModelRequest.of(model, settings or []), ModelRequest.of(ranker, []) if ranker else None
        name, ranker_name = as_location(model).rstrip("/"), as_location(ranker or "").rstrip("/")
        options = ServerOptions(host, port, replicas, timeout, candidates, max_length, key, name, ranker_name)
        serve_until_stopped(opening, options, ranking)


@app.command()
def tokenizer(
    inputs: Inputs,
    vocab_size: Annotated[int, typer.Option(metavar="N", help="All tokens, with the 256 bytes and the special ones.")],
    output: OutputFolder,
    special_token: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="One more beside <unk>, <s> and </s>. May be repeated.")
    ] = None,
    sample_mb: Annotated[float | None, typer.Option(metavar="MB", help="The most text to learn from: 50.")] = None,
    column: Annotated[str, typer.Option(metavar="NAME", help="Where a table has its text.")] = "text",
) -> None:
    """Train a SentencePiece tokenizer that transformers loads.

    \b
    scarabs tokenizer books/ --vocab-size 4096 --output tokenizer
    """
    from scarabs.commands.tokenizer import make_tokenizer
    from scarabs.core.settings.base import parse
    from scarabs.core.settings.tokenizer import TokenizerSettings

    given = {"vocab_size": vocab_size, "special_tokens": special_token, "sample_mb": sample_mb}
    with plain_errors():
        settings = parse(TokenizerSettings, {key: value for key, value in given.items() if value is not None})
        make_tokenizer(inputs, column, settings, output)


@app.command()
def export(
    model: Model,
    format: Annotated[
        Literal["onnx", "gguf", "llama2c", "merged"],
        typer.Option(
            help="onnx: for tables, classifiers and own tasks. gguf: for llama.cpp. llama2c: for llama2.c. "
            "merged: for transformers, with any adapter folded in."
        ),
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder; for gguf also FILE.gguf.")
    ],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[code=FILE]", help="The code of your own model or task.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="f32, f16 or bf16, or for gguf q8_0. Unset: f16 for gguf, the base's own for merged."
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own code run.")
    ] = False,
    original_base: Annotated[
        bool, typer.Option("--original-base", help="Merge an adapter that learnt in 4 bits into the unquantised base.")
    ] = False,
) -> None:
    """Write a model in another form."""
    from scarabs.core.console import say
    from scarabs.core.job_file import apply_overrides
    from scarabs.core.plugins import import_code
    from scarabs.core.submitted import earlier_output, persistent_output
    from scarabs.inference.exporting import checked_dtype
    from scarabs.inference.llama2c import export_llama2c
    from scarabs.inference.merged import export_merged

    with plain_errors():
        keys = apply_overrides({}, settings or [])
        import_code(keys.pop("code", []))
        if keys:
            raise InputError(f"export has no setting {next(iter(keys))!r}. It takes only code=FILE.")
        model, output = earlier_output(model), persistent_output(output, "--output")
        if dtype and format in ("onnx", "llama2c"):
            checked_dtype(dtype, format, ["f32"])
        if original_base and format in ("onnx", "llama2c"):
            raise InputError(f"--original-base is for merged and gguf. Export as merged first, and that as {format}.")
        if format == "onnx":
            from scarabs.inference.onnx import export_onnx

            say(f"Wrote {export_onnx(model, output, trust_remote_code)}, with its preprocessing beside it.")
        elif format == "gguf":
            from scarabs.inference.gguf import export_gguf

            say(f"Wrote {export_gguf(model, output, trust_remote_code, dtype, original_base)}.")
        elif format == "merged":
            say(f"Wrote {output}, in {export_merged(model, output, trust_remote_code, dtype, original_base)}.")
        else:
            export_llama2c(model, output)
            say(f"Wrote {output}. With llama2.c, in that folder: run model.bin -z tokenizer.bin")


@app.command()
def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A language model's folder, or a hub id.")],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Text, or messages as JSON. None: hold a conversation.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="max_new_tokens, temperature, top_p, top_k, min_p, repetition_penalty, seed, chat, trust_remote_code.",
        ),
    ] = None,
) -> None:
    """Write a language model's answer as it comes, or without a prompt answer each line of the input."""
    from scarabs.inference.generate import generate

    with plain_errors():
        generate(model, prompt, settings or [])


def main() -> None:
    try:
        app(prog_name="scarabs")
    finally:
        _skip_last_collection()


def _skip_last_collection() -> None:
    """At its exit, Python would spend two seconds on taking torch and transformers apart.

    A user's own code may count on that, since it also closes the files that were left open.
    """
    plugins = sys.modules.get("scarabs.core.plugins")
    if not (plugins and plugins.IMPORTED):
        gc.freeze()
