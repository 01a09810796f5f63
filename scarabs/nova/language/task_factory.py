"""The entry point of a scarabs 0.1.2 program for language models."""

from typing import Any

from scarabs.core.errors import InputError, optional, quoted
from scarabs.core.job import Generation
from scarabs.core.job_paths import located
from scarabs.core.settings.base import parse
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.language.factories import TrainerFactory
from scarabs.nova.log import logger
from scarabs.nova.program import open_task, run_session, warn_of_unfollowed
from scarabs.pretrained.causal.chats.turns import ChatWriter
from scarabs.pretrained.causal.prompts import Prompter
from scarabs.pretrained.named import Named, explained
from scarabs.training.hardware import choose_device


class TaskFactoryWithLLM:
    def __init__(self, args: TaskArguments | None = None) -> None:
        self.args = args
        if args is not None:
            self.task_name_or_path = args.task_name_or_path
            open_task(args)

    def train(
        self,
        TrainFunc: type[TrainerFactory],
        model: Any = None,
        tokenizer: Any = None,
        ds_train: Any = None,
        ds_eval: Any = None,
        data_collator: Any = None,
        **kwargs: Any,
    ) -> None:
        """Train `model` in place if `do_train`, and evaluate it if `do_eval`."""
        if not isinstance(args := self.args, TaskArguments):
            raise InputError("train needs TaskFactoryWithLLM(args).")
        if not (isinstance(TrainFunc, type) and issubclass(TrainFunc, TrainerFactory)):
            raise InputError(f"TrainFunc is {quoted(TrainFunc)}. Pass TrainerFactoryWithLLMPretrain or ...WithLLMSFT.")
        args.__post_init__()  # a program may have assigned to them
        warn_of_unfollowed(args)
        session = TrainFunc.session(args, model, tokenizer, data_collator, **kwargs)
        run_session(session, session.start, ds_train, ds_eval)

    def inference_with_load_model(
        self, model_tokenizer_config_name_or_path: str, model_func: Any, peft_name_or_path: str | None = None
    ) -> None:
        named = Named(located(str(model_tokenizer_config_name_or_path)))
        self.tokenizer = named.tokenizer()
        with named.located() as location, explained(f"the model {named.name}"):
            self.model = model_func.from_pretrained(location, use_safetensors=True, dtype="float32")
        if peft_name_or_path is not None:
            adapter = Named(located(str(peft_name_or_path)))
            if not adapter.has_weights:
                raise InputError(f"{adapter.name} has no adapter_model.safetensors. Name the folder of an adapter.")
            with adapter.located() as location, explained(f"the adapter {adapter.name}"):
                self.model = optional("peft").PeftModel.from_pretrained(self.model, location)
        self.device = choose_device("cpu" if self.args and (self.args.use_cpu or self.args.no_cuda) else "auto")
        self.model.to(self.device).eval()
        logger.info(f"model load success, model in device: {self.device}")

    def inference(self, X: str, max_tokens: int = 128) -> str:
        """The likeliest continuation of a text, up to the end token. No chat template is applied."""
        if not hasattr(self, "model"):
            raise InputError("No model is loaded. Call inference_with_load_model first.")
        prompter = Prompter(ChatWriter(self.tokenizer), is_chat=False)
        prompter.settings = parse(Generation, {"max_new_tokens": max_tokens})
        return prompter.continued(self.model, [self.tokenizer.encode(X) or [self.tokenizer.eos_token_id]])[0]
